#!/bin/sh
# Stand-ins for the science. Each takes its time, and leaves a file for the next.
set -eu
seconds=$1 stage=$2 system=$3 parent=${4-}
sleep "$seconds"
case $stage in
set-up) if [ "$parent" ]; then cat "$parent.frame"; fi >"$system.system" ;;
simulate) echo "$system on GPU $CUDA_VISIBLE_DEVICES" | cat "$system.system" - >"$system.trajectory" ;;
analyse) cksum <"$system.trajectory" >"$system.frame" ;; # the frame most worth a closer look
esac
