"""Splits a job's launch into one for each of its nodes. Only this step sees the whole job."""

from collections.abc import Collection, Sequence

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import Launch, MemoryClaim, NodeLaunch, NodeTaskLayout
from skerry.scheduler.node.launch.layout import hostfile_path, lay_out
from skerry.scheduler.node.launch.output import lasting_files


def split(launch: Launch, hostfile: str = "") -> list[NodeLaunch]:
    """Returns a launch for each grant. Raises SkerryError if the job cannot be laid out.

    `hostfile` is the text of the file at `hostfile_path`, if the job names one.
    """
    return _cut(launch, lay_out(launch, hostfile))


def split_without_tasks(launch: Launch) -> list[NodeLaunch]:
    """Returns a launch for each grant that starts nothing, and so cannot fail."""
    nodes = len(launch.hosts)
    return _cut(launch, [NodeTaskLayout(node, nodes, 0, (), ()) for node in range(nodes)])


def without_hostfile(launch: Launch) -> Launch:
    """Returns the launch with the same tasks on each node, numbered in blocks."""
    if not hostfile_path(launch):
        return launch
    shell = launch.jobspec.shell._replace(taskmap=None)
    return launch._replace(jobspec=launch.jobspec._replace(shell=shell))


def output_files(launch: Launch, streams: Collection[str]) -> dict[int, set[str]]:
    """Returns, by rank, the files of those streams that outlive the job.

    A path may be relative to the user's home on that node.
    """
    try:
        launches = split(without_hostfile(launch))  # It only deals the same numbers differently.
    except SkerryError:
        return {}
    return {each.key.rank: paths for each in launches if (paths := lasting_files(each, streams))}


def _cut(launch: Launch, layouts: Sequence[NodeTaskLayout]) -> list[NodeLaunch]:
    return [
        NodeLaunch(
            key=PartKey(launch.job, launch.attempt, grant.rank),
            jobspec=launch.jobspec,
            grant=grant,
            host=host,
            layout=tasks,
            uid=launch.uid,
            copy=launch.copy,
            url=launch.url,
            token=launch.token,
            warnings=launch.warnings,
            appends=launch.appends,
            owners=_claims_on(grant.rank, launch) if launch.owners else (),
        )
        for grant, host, tasks in zip(launch.allocation.grants, launch.hosts, layouts, strict=True)
    ]


def _claims_on(rank: int, launch: Launch) -> tuple[MemoryClaim, ...]:
    return tuple(
        MemoryClaim(held.memory, held.exclusive, owner.job, owner.attempt)
        for owner in launch.owners
        if (held := owner.grants.get(rank))
    )
