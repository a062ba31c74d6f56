"""Chooses where a part's tasks are started from.

The shepherd starts them itself when nothing can make it wait. Otherwise it forks a *starter*, which
may block as long as it likes. When the starter exits, its tasks become the shepherd's children.
"""

import os
import resource
import subprocess
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from . import limits, memory, places, relay, spawn, users
from .aftermath import WITNESS
from .descriptors import FEW_TASKS
from .failure import as_event
from .forking import Mailbox, fork
from .group import Group
from .mounts import Mounts
from .protocol import Plan, TaskPlan
from .spawn import Tell
from .streams import Streams


def is_quick(plan: Plan, mounts: Mounts) -> bool:
    if plan.keys() & {"files", "user", "group", "mps"} or len(plan["tasks"]) > FEW_TASKS:
        return False
    cwd = plan["cwd"]
    named = (each.get(name) for each in plan["environments"] for name in places.VARIABLES)
    directories = [cwd, *(_absolute(path, cwd) for path in named if path)]
    return all(map(mounts.is_local, directories)) and all(
        _has_plain_streams(task, cwd, mounts) and _has_local_program(task, plan, mounts)
        for task in plan["tasks"]
    )


def is_safe(plan: Plan, group: Group | None, guard: memory.Guard) -> bool:
    """Whether memory cannot run out while the shepherd is there to be killed for it."""
    if not group or "oom_score" not in group.bounds:
        return True
    if group.is_limited and (len(plan["tasks"]) > 1 or 0 < group.limit < memory.ROOMY):
        return False
    return guard.is_roomy(group.instances)


def _has_plain_streams(task: TaskPlan, cwd: str, mounts: Mounts) -> bool:
    if task["stdin"] is not None:
        return False
    return all(
        not sink["label"] and (sink["kept"] or _is_new_local_file(sink["path"], cwd, mounts))
        for sink in (task["stdout"], task["stderr"])
    )


def _is_new_local_file(path: str, cwd: str, mounts: Mounts) -> bool:
    # One that exists may be a FIFO, or so large that truncating it takes seconds.
    path = _absolute(path, cwd)
    return mounts.is_local(path) and not os.access(path, os.F_OK)


def _has_local_program(task: TaskPlan, plan: Plan, mounts: Mounts) -> bool:
    search_path = plan["environments"][task["environment"]].get("PATH")
    paths = _absolute_candidates(task["argv"][0], search_path, plan["cwd"])
    if mounts.are_local(paths):
        return True
    return any(map(spawn.is_program, takewhile(mounts.is_local, paths)))


@lru_cache(maxsize=256)
def _absolute_candidates(program: str, search_path: str | None, cwd: str) -> tuple[str, ...]:
    return tuple(_absolute(path, cwd) for path in spawn.candidates(program, search_path))


def _absolute(path: str, cwd: str) -> str:
    return path if path.startswith("/") else f"{cwd}/{path}"


def start_here(
    plan: Plan,
    streams: Streams,
    group: Group | None,
    direct: bool,
    task_limits: limits.Limits,
    tell: Tell,
) -> None:
    """Children inherit the cgroup that we visit. With `direct`, they can be born into a v2 one."""
    # Some kernels give a child that is born into a cgroup all of that cgroup's CPUs.
    direct = direct and (not group or _all_share_its_cpus(plan, group))
    try:
        descriptors = spawn.prepare(plan, streams)
        try:
            if group:
                group.enter(but_unified=direct)
            cgroup = group.unified if group and direct else ""
            spawn.start_each(plan, descriptors, tell, task_limits, cgroup)
        finally:
            if group:
                group.leave(but_unified=direct)
    except Exception as error:
        tell(as_event(error))
    finally:
        os.chdir("/")
        if group or plan["tasks"][0]["cpus"]:
            spawn.unpin()


def _all_share_its_cpus(plan: Plan, group: Group) -> bool:
    cpus = group.bounds.get("cpus")
    return not cpus or all(task["cpus"] in (None, cpus) for task in plan["tasks"])


def fork_starter(
    plan: Plan,
    streams: Streams,
    group: Group | None,
    oom_score: int | None,
    wanted: limits.Limits,
    mailbox: Mailbox,
) -> int:
    def work() -> None:
        os.setsid()
        streams.take_channels()  # the shepherd carries those
        task_limits = _make_room_for_streams(len(plan["tasks"])) | wanted
        try:
            memory.set_score(oom_score)
            if group:
                group.enter()
            if "user" in plan:
                streams.give_to(plan["user"])
            name = plan.get("group")
            gid = users.group_id(name, plan.get("user")) if name else None
            if name and gid is None:
                note = f"it may not take the group {name!r} here, so its files get the usual one"
                mailbox.post(["note", note])
            users.become(plan.get("user"), gid)
            if lack := _probe(plan):
                mailbox.post(["lacks", lack])
                return
            descriptors = spawn.prepare(plan, streams)
            if channels := streams.take_channels():
                mailbox.post(["relay", relay.start(channels, mailbox)])
            spawn.start_each(plan, descriptors, mailbox.post, task_limits)
        except Exception as error:
            mailbox.post(as_event(error))

    # The cleanup command needs both, even if the starter is killed at once.
    if "cleanup" in plan:
        Path(plan["tmpdir"], WITNESS).touch()
    if "user" in plan:
        os.chown(plan["tmpdir"], plan["user"], -1, follow_symlinks=False)
    return fork(work, [mailbox.fd, *streams.held])


def _probe(plan: Plan) -> str:
    """What the node lacks for this part, if anything."""
    if "probe" not in plan:
        return ""
    environment = plan["environments"][plan["tasks"][0]["environment"]]
    done = subprocess.run(plan["probe"], env=environment, capture_output=True)
    return done.stdout.decode(errors="replace").strip()


def _make_room_for_streams(tasks: int) -> limits.Limits:
    """Raises the limit on open files if need be. Returns what the tasks must get back."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limits.apply({resource.RLIMIT_NOFILE: hard}) if 8 * (tasks + 2) > soft else {}
