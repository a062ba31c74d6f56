#!/bin/sh
# Four one-GPU simulations inside one job:  skerry batch examples/nesting/simulations.sh
# skerry: --cores-per-slot 20 --gpus-per-slot 4
# skerry: --time-limit 1h

# Each holds its GPU for a moment, where a real one would run its program.
simulate='echo "simulation {cc}: GPU $CUDA_VISIBLE_DEVICES"; sleep 0.2'

# They go to this job's own instance. `run` prints their output, and fails if any of them does.
skerry run --cc 1-4 -c 5 -g 1 --job-name 'simulation-{cc}' sh -c "$simulate"
