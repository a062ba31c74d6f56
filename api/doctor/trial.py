"""Real jobs in a private instance: what its shepherd can enforce, and how it starts tasks."""

import os
import pwd
import select
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.api.client.rest import RestClient
from skerry.api.doctor import Finding, Status
from skerry.api.server.settings import Settings
from skerry.api.start.launchers import without_launcher
from skerry.jobspec import idset
from skerry.jobspec.builder import build
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import interpreter, state_dir
from skerry.scheduler.model.views.nodes import Enforcement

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


class _Trial(NamedTuple):
    what: str
    script: str  # fails unless the task got what it should
    options: dict[str, Any]  # of `build`
    user: str | None = None


def check(settings: Settings) -> Iterator[Finding]:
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
            yield Finding("cgroups", status, f"{otherwise}: {how}", _advice(kind))
        elif has_gpus or kind != "gpus":
            yield Finding("cgroups", "ok", f"{kind} can be enforced, with {how}")


def _advice(kind: str) -> str:
    if not os.geteuid():
        return _MANUAL
    otherwise = "" if kind == "gpus" else f" or, {_DELEGATE}"
    return f"run the daemon as root{otherwise}; {_MANUAL}"
