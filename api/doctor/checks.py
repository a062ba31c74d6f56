"""The checks, in their order: hardware, state directory, trial jobs, and a running daemon."""

import os
import pwd
import select
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.api.client import address
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import NoConnectionError, RefusedError
from skerry.api.doctor import Finding, Status
from skerry.api.server.settings import Settings
from skerry.api.start.launchers import without_launcher
from skerry.api.text import counted, resource_text
from skerry.jobspec import hostlist, idset, size
from skerry.jobspec.builder import build
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import causes, hwloc, machine
from skerry.scheduler.discovery.hardware import DiscoveryError
from skerry.scheduler.discovery.host import Host, text
from skerry.scheduler.discovery.recording import explain
from skerry.scheduler.graph.source import ClusterSource
from skerry.scheduler.host import interpreter, state_dir
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.views.nodes import Enforcement, ResourceListingView
from skerry.scheduler.node.shepherd.mounts import mount_table
from skerry.scheduler.store.database import format_of, lock_holder
from skerry.scheduler.store.migrations import SCHEMA_VERSION

# Somebody chose these. Any other exclusion of a GPU is a fault.
_CHOSEN = (causes.DISPLAY.why, causes.FOREIGN.why, "hidden by ")
_NO_ROOM, _LITTLE_ROOM = 16 << 20, 1 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = "nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "9p", "fuse", "panfs", "wekafs"
_PRIVATE_FILES = (state_dir.DATABASE, state_dir.TOKEN, state_dir.JOIN_TOKEN)
_ELSEWHERE = "choose another --state"
_START_SECONDS = 60.0
_JOB_SECONDS = 20.0
_OTHER_USER = "nobody"
_ADVICE = "`skerry start -- skerry run true` shows more; mend what it names, or try another Python"
_OTHERWISE = {
    "cpus": "tasks are pinned, but can widen their affinity",
    "memory": "a job can use more memory than it asked for",
    "gpus": "a job can reach other GPUs by changing CUDA_VISIBLE_DEVICES",
}
_DELEGATE = "under cgroup v2, with `systemd-run --user --scope -p Delegate=yes`"
_MANUAL = "docs/containment.md says what it takes"
_ANSWER_SECONDS = 10.0
_NO_DAEMON = Finding("daemon", "note", "none is running", "start one with `skerry serve`")
_CURES = {
    "down": "start `skerry agent` there and read its log, or `skerry remove` the node",
    "drained": "when it is mended, `skerry undrain` the node",
}


def examine(settings: Settings, url: str | None) -> Iterator[Finding]:
    findings, inventory = check_hardware(Host(), settings.source)
    yield from findings
    yield from check_state(settings.state)
    if inventory:
        yield from try_jobs(settings)
    yield from check_daemon(url)


def check_hardware(host: Host, source: ClusterSource) -> tuple[list[Finding], Inventory | None]:
    try:
        inventory = machine.discover(
            reserve_cpus=source.reserve_cpus,
            use_isolated=source.use_isolated,
            host=host,
            mends=False,
        )
    except DiscoveryError as error:
        advice = "mend that; until then `skerry serve` does not start"
        return [Finding("discovery", "problem", str(error), advice)], None
    findings = [_hwloc(host), *_isolation(inventory), *_driver(host, inventory), *_gpus(inventory)]
    for warning in inventory.warnings:
        if "lstopo failed" not in warning:
            advice = "see docs/discovery.md; `skerry discover` shows what is used meanwhile"
            findings.append(Finding("discovery", "warning", warning, advice))
    return findings, inventory


def _hwloc(host: Host) -> Finding:
    try:
        hardware = hwloc.run_lstopo(host)
    except DiscoveryError as error:
        message = f"lstopo is installed, but {error}, so the topology comes from sysfs"
        advice = "run `lstopo --of xml -` to see why, and upgrade or remove that hwloc"
        return Finding("hwloc", "warning", message, advice)
    if hardware is None:
        advice = "install hwloc (hwloc-nox on Debian) if cores must be numbered exactly as by Flux"
        return Finding("hwloc", "note", "there is no lstopo; the topology comes from sysfs", advice)
    sockets = counted(len({core.package for core in hardware.cores}), "socket")
    cores = counted(len(hardware.cores), "core")
    return Finding("hwloc", "ok", f"lstopo finds {cores} in {sockets}")


def _isolation(inventory: Inventory) -> Iterator[Finding]:
    cpus = idset.encode(cpu for core in inventory.cores for cpu in core.cpus)
    usable = f"jobs get {counted(len(inventory.cores), 'core')} (CPUs {cpus})"
    excluded = [each for each in inventory.excluded if each.resource in ("core", "cpu")]
    yield Finding("isolation", "ok", usable if excluded else f"{usable}; none is excluded")
    for each in excluded:
        status: Status = "note" if each.advice else "ok"
        yield Finding("isolation", status, explain(each, inventory), each.advice)


def _driver(host: Host, inventory: Inventory) -> Iterator[Finding]:
    if inventory.nvidia_driver:
        yield Finding("driver", "ok", f"NVIDIA {inventory.nvidia_driver} answers through NVML")
        if inventory.one_slice_per_process and any(gpu.slices for gpu in inventory.gpus):
            message = "this driver shows a process one MIG slice at most"
            yield Finding("driver", "note", message, "upgrade to R570, if a task needs several")
    elif text(host.path("/proc/driver/nvidia/version")):
        message = "NVIDIA's kernel module is loaded, but NVML does not answer"
        advice = (
            "run `nvidia-smi`; install the libnvidia-ml of the module's version, or reboot after "
            "an upgrade; in a container, ask for the GPUs (docker run --gpus all)"
        )
        yield Finding("driver", "warning", message, advice)
    if any(gpu.vendor == "amd" for gpu in inventory.gpus):
        yield Finding("driver", "ok", "AMD's driver reports its GPUs")


def _gpus(inventory: Inventory) -> Iterator[Finding]:
    excluded = [each for each in inventory.excluded if each.resource in ("gpu", "mig")]
    if whole := [gpu for gpu in inventory.gpus if not gpu.mig_mode]:
        models = ", ".join(dict.fromkeys(gpu.model or "unknown model" for gpu in whole))
        yield Finding("gpus", "ok", f"jobs get {counted(len(whole), 'GPU')}: {models}")
    if slices := [piece.profile for gpu in inventory.gpus for piece in gpu.slices]:
        profiles = ", ".join(dict.fromkeys(slices))
        yield Finding("gpus", "ok", f"jobs get {counted(len(slices), 'MIG slice')}: {profiles}")
    if not inventory.gpus and not excluded:
        yield Finding("gpus", "ok", "the machine has none, and so needs no driver")
    for each in excluded:
        message = explain(each, inventory).removesuffix(f": {each.advice}")
        status: Status = "note" if each.why.startswith(_CHOSEN) else "warning"
        yield Finding("gpus", status if each.advice else "ok", message, each.advice)


def check_state(state: Path) -> Iterator[Finding]:
    state = Path(os.path.realpath(state))
    nearest = next(path for path in (state, *state.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir():
        yield Finding("state", "problem", f"{nearest} is not a directory", _ELSEWHERE)
        return
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        advice = f"run as its owner, mend its mode or its mount, or {_ELSEWHERE}"
        yield Finding("state", "problem", f"this user cannot write to {nearest}", advice)
        return
    if nearest == state:
        yield from _permissions(state)
    else:
        yield Finding("state", "ok", f"{state} does not exist yet; the daemon can make it")
    yield _file_system(nearest)
    yield _room(nearest)
    if (database := state / state_dir.DATABASE).exists():
        yield _database(database)


def _permissions(state: Path) -> Iterator[Finding]:
    about, quoted = state.stat(), shlex.quote(str(state))
    will_start = state_dir.is_volume(state) or state_dir.is_own_and_empty(state)
    status: Status = "warning" if will_start else "problem"
    if about.st_uid not in (0, os.geteuid()):
        message = f"{state} belongs to uid {about.st_uid}, who could run commands as the daemon"
        yield Finding("state", status, message, f"run as that user, or: chown -R $USER {quoted}")
    elif state_dir.others_can_write(about):
        message = f"others can write to {state}, and so can run commands as the daemon's user"
        yield Finding("state", status, message, f"chmod 700 {quoted}")
    else:
        yield Finding("state", "ok", f"only its owner can write to {state}")
    is_open = about.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    for file in (state / name for name in _PRIVATE_FILES if is_open):
        if file.exists() and file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            message = f"others can open {file.name}, which holds secrets"
            yield Finding("state", "warning", message, f"chmod 600 {shlex.quote(str(file))}")


def _file_system(directory: Path, table: Path = Path("/proc/self/mountinfo")) -> Finding:
    kinds = {Path(mount.point): mount.type for mount in mount_table(table)}
    kind = next((kinds[path] for path in (directory, *directory.parents) if path in kinds), "")
    if kind in _IN_MEMORY:
        message = f"it is on {kind}, so a reboot loses every job"
        return Finding("state", "warning", message, f"{_ELSEWHERE}, on a disk")
    if kind.startswith(_REMOTE):
        message = f"it is on {kind}, where every submission waits for the server"
        return Finding("state", "note", message, "a local disk is faster")
    return Finding("state", "ok", f"it is on {kind or 'a local file system'}")


def _room(directory: Path) -> Finding:
    free, about = shutil.disk_usage(directory).free, os.statvfs(directory)
    advice = f"free some, bound the history with --keep-for or --keep-jobs, or {_ELSEWHERE}"
    if about.f_files and not about.f_favail:
        return Finding("state", "problem", "its file system has no inode left", advice)
    if free >= _LITTLE_ROOM:
        return Finding("state", "ok", f"{size.describe(free)} is free there")
    status: Status = "problem" if free < _NO_ROOM else "warning"
    message = f"only {size.describe(free)} is free there, and on a full disk no job starts"
    return Finding("state", status, message, advice)


def _database(file: Path) -> Finding:
    try:
        pid = lock_holder(file)
    except OSError as error:
        advice = f"mend its owner and mode, turn on its mount's file locks, or {_ELSEWHERE}"
        return Finding("state", "problem", f"cannot lock {file}: {error.strerror}", advice)
    if pid is not None:  # Its file may be half-way through a write, and is best left alone.
        who = f"process {pid}" if pid > 0 else "a process on another host or in a container"
        message = f"the database is locked by {who}; a second daemon is refused"
        return Finding("state", "ok", message)
    try:
        found = format_of(file)
    except StoreError as error:
        return Finding("state", "problem", str(error), f"put a backup there, or {_ELSEWHERE}")
    if found > SCHEMA_VERSION:
        message = f"the database has format {found}, and this Skerry reads up to {SCHEMA_VERSION}"
        return Finding("state", "problem", message, f"upgrade Skerry, or {_ELSEWHERE}")
    if file.with_name(f"{file.name}-wal").exists():
        return Finding("state", "ok", "the last daemon was cut off; the next replays its log")
    if found < SCHEMA_VERSION:
        message = f"the next daemon migrates the database from format {found} to {SCHEMA_VERSION}"
        return Finding("state", "note", message, "copy it first, if you may want to go back")
    message = f"the database has the current format, {found}, and is not in use"
    return Finding("state", "ok", message)


class _Trial(NamedTuple):
    what: str
    script: str  # fails unless the task got what it should
    options: dict[str, Any]  # of `build`
    user: str | None = None


def try_jobs(settings: Settings) -> Iterator[Finding]:
    """Run real jobs in a private instance, to see what its shepherd can start and enforce."""
    try:
        with _instance(settings) as (url, token):
            owner = RestClient(url, token, patience=0)
            listing = owner.resources()
            enforcement, has_gpus = listing["enforcement"], bool(listing["nodes"][0]["gpus"])
            yield from _containment(enforcement, settings.containment, has_gpus=has_gpus)
            for trial in _trials(enforcement):
                theirs = owner.create_token(trial.user)["token"] if trial.user else token
                yield _run(trial, RestClient(url, theirs, patience=0))
    except (SkerryError, OSError) as error:
        yield Finding("trial", "problem", f"no job could be tried: {error}", _ADVICE)


def _trials(enforcement: Enforcement) -> Iterator[_Trial]:
    yield _Trial("a plain job", "true", {})
    stdin = {"input": {"stdin": {"type": "file", "path": "/proc/version"}}}
    yield _Trial("a job that is started through a fork", "read _", {"shell_options": stdin})
    limit = {"shell_options": {"rlimit": {"nofile": 64}}}
    yield _Trial("a job with a low rlimit", 'test "$(ulimit -n)" = 64', limit)
    if any(enforcement[kind]["enforced"] for kind in ("cpus", "memory")):
        script = "grep -q '/job-' /proc/self/cgroup"
        yield _Trial("a contained job", script, {"memory": "64MB"})
    if not os.geteuid():
        with suppress(KeyError):
            script = f'test "$(id -u)" = {pwd.getpwnam(_OTHER_USER).pw_uid}'
            yield _Trial(f"a job of another user ({_OTHER_USER})", script, {}, _OTHER_USER)


def _run(trial: _Trial, client: RestClient) -> Finding:
    command = ["/bin/sh", "-c", f"{trial.script} && echo ran"]
    jobspec = build(command, cwd="/", environment={"PATH": os.defpath}, **trial.options)
    # Root's own jobs still run, as in a container that has no other accounts.
    status: Status = "warning" if trial.user else "problem"
    job = client.wait(client.submit(jobspec)["id"], _JOB_SECONDS)
    if job["result"] != "COMPLETED":
        how = "failed" if job["result"] else f"did not end within {_JOB_SECONDS:g} s"
        why = f": {job['reason']['message']}" if job["reason"] else ""
        if not job["result"]:
            client.cancel_many([job["id"]])
        return Finding("trial", status, f"{trial.what} {how}{why}", _ADVICE)
    if b"".join(client.output(job["id"], "stdout")) != b"ran\n":
        return Finding("trial", status, f"{trial.what} ran, but its output was lost", _ADVICE)
    return Finding("trial", "ok", f"{trial.what} ran")


@contextmanager
def _instance(settings: Settings) -> Iterator[tuple[str, str]]:
    """Run a `skerry start` until its stdin is closed, and yield its URL and its owner's token."""
    with tempfile.TemporaryDirectory(prefix="skerry-doctor-", dir="/tmp") as home:
        state, log = Path(home, "state"), Path(home, "log")
        # With `required`, it would stop before it had said what it can enforce.
        mode = "off" if settings.containment == "off" else "auto"
        options = ["--alone", "--state", str(state), "--containment", mode]
        options += ["--use-isolated"] * settings.use_isolated
        if settings.reserve_cpus:
            options += ["--reserve-cpus", idset.encode(sorted(settings.reserve_cpus))]
        waiting = ["/bin/sh", "-c", 'echo "$SKERRY_URL"; read _ || true']
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*interpreter.running("skerry.api.cli"), "start", *options, "--", *waiting],
                # Like `serve`, it must take no notice of an allocation around it.
                env=without_launcher(os.environ) | {"XDG_RUNTIME_DIR": home},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        try:
            assert process.stdout
            if not select.select([process.stdout], [], [], _START_SECONDS)[0]:
                raise SkerryError(f"an instance did not start within {_START_SECONDS:g} s")
            if not (url := process.stdout.readline().decode().strip()):
                last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
                raise SkerryError(last.removeprefix("skerry: ") or "its instance did not start")
            yield url, (state / state_dir.TOKEN).read_text("utf-8").strip()
        finally:
            try:
                process.communicate(timeout=_JOB_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()  # Its reaper ends the jobs.
                process.wait()


def _containment(enforcement: Enforcement, mode: str, *, has_gpus: bool) -> Iterator[Finding]:
    """Yield what can be enforced, and what to do about the rest. `mode` is --containment."""
    if mode == "off":
        yield Finding("cgroups", "ok", "they are not used (--containment off)")
        return
    status: Status = "problem" if mode == "required" else "note"
    for kind, otherwise in _OTHERWISE.items():
        how = enforcement[kind]["how"]
        if not enforcement[kind]["enforced"]:
            as_root = "run the daemon as root" + ("" if kind == "gpus" else f" or, {_DELEGATE}")
            advice = f"{as_root}; {_MANUAL}" if os.geteuid() else _MANUAL
            yield Finding("cgroups", status, f"{otherwise}: {how}", advice)
        elif has_gpus or kind != "gpus":
            yield Finding("cgroups", "ok", f"{kind} can be enforced, with {how}")


def check_daemon(url: str | None) -> Iterator[Finding]:
    is_named = bool(url or os.environ.get("SKERRY_URL", "").strip())
    if not is_named and not address.may_have_local_daemon():
        yield _NO_DAEMON
        return
    try:
        client = RestClient(url, patience=0, timeout=_ANSWER_SECONDS)
        listing = client.resources()
    except RefusedError as error:
        yield Finding("daemon", "problem", str(error), "set SKERRY_TOKEN to a token of that daemon")
    except SkerryError as error:
        is_absent = isinstance(error, NoConnectionError) and not is_named
        advice = "check --url or SKERRY_URL, and read the daemon's log"
        yield _NO_DAEMON if is_absent else Finding("daemon", "problem", str(error), advice)
    else:
        yield from _daemon_findings(client.transport.address, listing)


def _daemon_findings(where: address.Address, listing: ResourceListingView) -> Iterator[Finding]:
    nodes = counted(listing["totals"]["nodes"], "node")
    rehearsal = ", as a rehearsal" if listing["rehearsal"] else ""
    yield Finding("daemon", "ok", f"it answers at {where}, and has {nodes}{rehearsal}")
    for what, state, how in resource_text.enforcement(listing):
        if state == "enforced":
            yield Finding("daemon", "ok", f"it enforces {what}: {how}")
        else:
            advice = "see docs/shares.md" if "shares" in what else "see docs/containment.md"
            yield Finding("daemon", "note", f"it does not enforce {what}: {how}", advice)
    names = defaultdict(list)
    for node in listing["nodes"]:
        if node["state"] in _CURES:
            names["", node["state"], node["reason"]].append(node["name"])
        for gpu in node["gpus"]:
            if gpu["state"] == "drained" and gpu["reason"]:
                names[f"GPU {gpu['id']} of ", "drained", gpu["reason"]].append(node["name"])
    for (device, state, why), hosts in names.items():
        message = f"{device}{hostlist.encode(hosts)} is {state}: {why}"
        yield Finding("nodes", "warning", message, _CURES[state])
    for warning in listing["warnings"]:
        yield Finding("nodes", "note", warning, "`skerry resources` shows what is used meanwhile")
