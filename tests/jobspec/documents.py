"""Small jobspecs for tests to vary."""

import pytest

from skerry.jobspec import JobspecError, parse


def vertex(kind, count=1, *children, **more):
    return {"type": kind, "count": count, **({"with": list(children)} if children else {}), **more}


def slot(count=1, *children, label="task"):
    return vertex("slot", count, *(children or [vertex("core")]), label=label)


def task(label="task", command=("app",), count=None, **more):
    return {"command": list(command), "slot": label, "count": count or {"per_slot": 1}, **more}


def jobspec(resources=None, tasks=None, version=999, **system):
    return {
        "version": version,
        "resources": resources or [slot()],
        "tasks": tasks or [task()],
        "attributes": {"system": {"duration": 60, **system}},
    }


def with_options(options, **more):
    return jobspec(shell={"options": options}, **more)


def only_fault(data, read=parse):
    with pytest.raises(JobspecError) as refusal:
        read(data)
    (fault,) = refusal.value.faults
    return fault
