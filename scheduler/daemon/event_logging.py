"""The daemon's log lines about jobs and nodes.

A job's command, environment and paths may hold secrets, and so may the sentence of its reason,
which can quote them. None of those is logged.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from skerry.jobspec import hostlist, jobid
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model import events
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.commands import Command, NoteStart, Record, RecordAttempt, Start
from skerry.scheduler.model.job import Job, JobSnapshot, JobState, exit_code

log = logging.getLogger("skerry.scheduler.daemon.chronicle")  # Users filter their logs by it.


def is_enabled() -> bool:
    return log.isEnabledFor(logging.INFO)


def log_events(batch: Iterable[events.Event], resources: ReadOnlyResources) -> None:
    """Log the changes that the events bring to nodes. The core must not have handled them yet."""
    nodes = resources.cluster.nodes
    is_down: dict[int, bool] = {}  # where these events have changed that
    for event in batch:
        match event:
            case events.HardwareChanged(cluster):
                is_down |= dict.fromkeys(_log_hardware(nodes, cluster.nodes), True)
                nodes = cluster.nodes
            case events.NodeCameUp(rank) if is_down.get(rank, rank in resources.down):
                is_down[rank] = False
                _log_node(nodes[rank], "node_up", "is up")
            case events.NodeWentDown(rank, why) if not is_down.get(rank, rank in resources.down):
                is_down[rank] = True
                _log_node(nodes[rank], "node_down", "is down", why=why)
            case events.NodeLost(rank, _, note):
                _log_node(nodes[rank], "node_lost", "is given up, with its jobs", why=note)
            case events.NodeDrained(rank, why):
                _log_node(nodes[rank], "node_drained", "is drained", why=why)
            case events.NodeUndrained(rank):
                _log_node(nodes[rank], "node_undrained", "is undrained")
            case events.GpuUseChanged(rank, gpu, None):
                _log_node(nodes[rank], "gpu_released", "has a GPU back", gpu=gpu)
            case events.GpuUseChanged(rank, gpu, busy):
                _log_node(nodes[rank], "gpu_busy", "has a GPU in other hands", gpu=gpu, why=busy)
            case events.InstanceEnding(_, note):
                log.info("the instance is ending", extra={"event": "instance_ending", "why": note})


def _log_hardware(before: Sequence[Node], after: Sequence[Node]) -> list[int]:
    """Log the nodes that differ, and return the ranks of new ones, which have yet to come up."""
    added = []
    for old, new in zip_longest(before, after):
        if old is None or old.is_vacant:
            if not new.is_vacant:
                added.append(new.rank)
                _log_node(new, "node_added", "is joining")
        elif new.is_vacant:
            _log_node(old, "node_removed", "is removed")
        elif new is not old and new.inventory != old.inventory:
            _log_node(new, "node_changed", "has other hardware now")
    return added


def _log_node(node: Node, event: str, what: str, **fields: object) -> None:
    log.info("%s %s", node.name, what, extra={"event": event, "node": node.name, **fields})


def log_commit(new: Sequence[Job], commands: Iterable[Command], table: JobTable) -> None:
    """Log what a commit has done to jobs."""
    is_verbose = log.isEnabledFor(logging.DEBUG)
    for job in new if is_verbose else ():
        log.debug("a job was submitted", extra=_about(job, "job_submitted"))
    for command in commands:
        if isinstance(command, Record):
            if command.job.state is JobState.INACTIVE:
                _log_end(command.job)
        elif isinstance(command, RecordAttempt):
            if requeued := table.active.get(command.job):  # Else it has ended in the same commit.
                fields = {"attempt": command.attempt, "reason": command.reason["code"]}
                log.info("a job is queued again", extra=_about(requeued, "job_requeued") | fields)
        elif is_verbose and isinstance(command, Start | NoteStart):
            nodes, ranks = command.cluster.nodes, sorted(command.job.open_ranks)
            names = hostlist.encode(nodes[rank].name for rank in ranks)
            start = {"node": names, "attempt": command.job.attempt}
            log.debug("a job has started", extra=_about(command.job, "job_started") | start)


def _log_end(job: JobSnapshot) -> None:
    fields = {
        "result": job.result,
        "exit_code": None if job.status is None else exit_code(job.status),
        "reason": job.reason and job.reason["code"],
        "waited": job.t_run and round(job.t_run - job.t_submit, 3),
        "ran": job.t_run and job.t_inactive and round(job.t_inactive - job.t_run, 3),
    }
    log.info("a job has ended", extra=_about(job, "job_ended") | fields)


def _about(job: Job | JobSnapshot, event: str) -> dict[str, object]:
    attributes = job.attributes
    return {
        "event": event,
        "job": jobid.encode(job.id),
        "job_name": job.name,
        "user": attributes.user,
        "queue": attributes.queue,
        "instance": jobid.encode(attributes.parent) if attributes.parent else None,
    }
