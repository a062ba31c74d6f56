"""The commands that probe for, remove, pause and pin the containers of Docker and Podman.

They are shell scripts, since they run as the job's user, who may be unable to run our Python.
Whatever varies is an argument.
"""

import json
import shutil
from pathlib import Path

from skerry.scheduler.node.shepherd.cleanup import WITNESS

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ID_PREFIX = ".skerry-container-"

# If the runtime fails, there may still be proof that nothing runs: a reboot, or the lack of any id.
# A client writes a container's id down before it starts it. The witness was made beside the ids,
# and tells that they have not merely been deleted.
_REMOVE = f"""
boot=$1 witness=$2; shift 2
is_harmless() {{
    read -r now < {_BOOT_ID} && [ "${{boot:-$now}}" != "$now" ] && return
    for id in "${{witness%/*}}"/{_ID_PREFIX}*; do [ -s "$id" ] && return 1; done
    [ -e "$witness" ]
}}
is_harmless || exec "$@"
timeout --signal=KILL 10 "$@"
exit 0
"""
# The verb fails for a container that ends meanwhile, so what counts is that none is left over. One
# that is only created may be about to start. The processes of a local Podman are the shepherd's.
_SWITCH = """
runtime=$1 program=$2 verb=$3 from=$4; shift 4
if [ "$runtime" = podman ]; then
    is_remote=$("$program" version --format='{{if .Server}}yes{{end}}') || exit
    [ "$is_remote" ] || exit 0
fi
ids=$("$program" ps --quiet --filter=status="$from" "$@") || exit
[ -z "$ids" ] || "$program" "$verb" $ids
[ "$verb" = pause ] && set -- --filter=status=created "$@"
ids=$("$program" ps --all --quiet --filter=status="$from" "$@") && [ -z "$ids" ]
"""
# Any other error is left for the job's own client to meet, and to show.
_PROBE = """
said=$(timeout --kill-after=1 20 "$1" version 2>&1 > /dev/null)
case $?:$said in
    0:* | *"ermission denied"*) ;;
    124:* | *onnect*) echo "Docker's engine does not answer" ;;
esac
"""
# An OCI hook reads the container's state, with its pid, as JSON.
_PIN = """
pid=$(sed -n 's/.*"pid": *\\([0-9][0-9]*\\).*/\\1/p')
exec "$1" --all-tasks --pid --cpu-list "$2" "$pid" > /dev/null
"""


def id_file(tmpdir: str, rank: int) -> str:
    return f"{tmpdir}/{_ID_PREFIX}{rank}"


def docker_probe(program: str) -> list[str]:
    return _script(_PROBE, program)


def removal(runtime: str, program: str, names: list[str], tmpdir: str) -> list[str]:
    """Exits with 0 once none of them can be running. A container outlives a killed client."""
    at_once = ["--time=0", "--ignore"] if runtime == "podman" else []
    remove = [program, "rm", "--force", "--volumes", *at_once, *names]
    return _script(_REMOVE, _boot_id(), f"{tmpdir}/{WITNESS}", *remove)


def pausing(runtime: str, program: str, names: list[str]) -> tuple[list[str], list[str]]:
    """The commands that pause and unpause them. Each exits with 0 if it has left none out."""
    filters = [f"--filter=name={name}" for name in names]
    return (
        _script(_SWITCH, runtime, program, "pause", "running", *filters),
        _script(_SWITCH, runtime, program, "unpause", "paused", *filters),
    )


def pinning_hook(cpus: str) -> bytes:
    """For Podman's hooks directory. Recent runc and crun give a container all CPUs, before this."""
    arguments = _script(_PIN, shutil.which("taskset") or "taskset", cpus)
    hook = {"path": arguments[0], "args": arguments, "env": ["PATH=/usr/bin:/bin"]}
    when = {"when": {"always": True}, "stages": ["createRuntime"]}
    return json.dumps({"version": "1.0.0", "hook": hook, **when}).encode()


def _script(text: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", text, "skerry", *arguments]


def _boot_id() -> str:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return ""
