# Arguments: how many beats to live, the last task's exit code or signal, and what it leaves behind.
# All tasks append to one file, so the order of its lines is the order in time, with no clock.
beats=$1 ending=$2 stray=$3
me="$SKERRY_JOB_ID $SKERRY_TASK_RANK"

if [ "$beats" = stray ]; then
    # Told to stop, it holds on for a while, or until it is killed.
    left=-1
    [ "$ending" = deaf ] && trap '' TERM ALRM || trap 'left=4' TERM ALRM
    while [ $left != 0 ] && echo "beat $stray" >>trace; do
        sleep .05
        left=$((left - 1))
    done
    exit
fi

while read -r name value; do
    [ "$name" = Cpus_allowed_list: ] && cpus=$value
done </proc/$$/status
echo "begin $me $SKERRY_NODE $cpus $CUDA_VISIBLE_DEVICES" >>trace

case $stray in
    background) sh "$0" stray slow "$me" & ;;
    slow | deaf) (env -i PATH="$PATH" setsid sh "$0" stray "$stray" "$me" &) ;;
esac

while [ "$beats" != 0 ] && echo "beat $me" >>trace; do
    sleep .05
    beats=$((beats - 1))
done

[ $((SKERRY_TASK_RANK + 1)) = "$SKERRY_JOB_SIZE" ] || ending=0
echo "exit $me $ending" >>trace
[ "$ending" -gt 128 ] && kill -$((ending - 128)) $$
exit "$ending"
