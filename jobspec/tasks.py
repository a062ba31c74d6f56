"""Reads a jobspec's tasks, and ties each to a slot."""

from typing import Any

from skerry.jobspec import limits, taskmap
from skerry.jobspec.environment import clean_environment
from skerry.jobspec.errors import JobspecError, quote, suggestion
from skerry.jobspec.model import ShellOptions, Task
from skerry.jobspec.notes import Notes
from skerry.jobspec.request import Slot
from skerry.jobspec.shell import OPTIONS
from skerry.jobspec.workflow import starts_flux_instance

_HOLD_NOTHING = frozenset({"core", "gpu", "memory", "gpu-memory", "mig"})


def read_tasks(
    entries: list[Any], slots: dict[str, Slot], shell: ShellOptions, notes: Notes
) -> tuple[Task, ...]:
    tasks: list[Task] = []
    least = 0
    for entry in entries:
        task = _read_task(entry, len(tasks), slots, notes)
        tasks.append(task)
        least += _least_tasks(task, slots[task.slot])
    if shell.per_resource:
        least = _least_per_resource(tasks, slots, *shell.per_resource, notes)
    if least > limits.TASKS:
        raise JobspecError.at("/tasks", f"the job exceeds the limit of {limits.TASKS} tasks")
    if len(slots) > 1:
        used = {task.slot for task in tasks}
        for label, slot in slots.items():
            if label not in used and "slot" not in slot.contents:
                notes.warn("/tasks", f"no task names the slot {quote(label)}, which is held anyway")
    if shell.taskmap and shell.taskmap[0] == "manual" and not shell.per_resource:
        _check_manual_map(shell.taskmap[1], tasks, slots, least)
    return tuple(tasks)


def _read_task(entry: dict[str, Any], index: int, slots: dict[str, Slot], notes: Notes) -> Task:
    command = tuple(entry["command"])
    if not command[0]:
        raise JobspecError.at(f"/tasks/{index}/command/0", "the program's name is empty")
    if index and starts_flux_instance(command):
        notes.cannot_honour(f"/tasks/{index}/command", "an instance must be the job's only task")
    label = entry["slot"]
    if label not in slots:
        label = _stand_in_slot(label, f"/tasks/{index}/slot", slots, notes)
    ((per, count),) = entry["count"].items()
    resource = None
    if per == "per_resource":
        resource, count = count["type"], count["count"]
        contents = slots[label].contents
        if resource not in contents and contents.keys() <= _HOLD_NOTHING:
            why = f"the slot holds no {quote(resource)}, so no task would run"
            notes.cannot_honour(f"/tasks/{index}/count/per_resource/type", why)
    environment = _read_optional_keys(entry, f"/tasks/{index}", notes) if len(entry) > 3 else {}
    return Task(command, label, per, int(count), resource, environment)


def _stand_in_slot(label: str, pointer: str, slots: dict[str, Slot], notes: Notes) -> str:
    innermost = [name for name, slot in slots.items() if "slot" not in slot.contents]
    missing = f"no slot has the label {quote(label)}"
    if len(innermost) == 1:
        notes.warn(pointer, f"{missing}; the task runs in {quote(innermost[0])}")
    else:
        notes.cannot_honour(pointer, f"{missing}; {suggestion(label, slots)}")
    return next(iter(slots))


def _read_optional_keys(entry: dict[str, Any], pointer: str, notes: Notes) -> dict[str, Any]:
    """Check a task's other keys, and return its environment."""
    if entry.get("distribution", "block") != "block":
        notes.cannot_honour(
            f"{pointer}/distribution",
            f"the distribution {quote(entry['distribution'])} is not supported; "
            "use the shell option 'taskmap'",
        )
    attributes = entry.get("attributes") or {}
    notes.refuse_mistaken(f"{pointer}/attributes", attributes, ["environment"])
    environment: dict[str, Any] = attributes.get("environment", {})
    clean_environment(environment, f"{pointer}/attributes/environment")
    return environment


def _least_tasks(task: Task, slot: Slot) -> int:
    if task.per == "total":
        return task.count
    return task.count * slot.least * (slot.contents.get(task.resource, 1) if task.resource else 1)


def _least_per_resource(
    tasks: list[Task], slots: dict[str, Slot], kind: str, count: int, notes: Notes
) -> int:
    if len(tasks) > 1:
        why = "it cannot replace the counts of several tasks; give each a 'per_resource' count"
        notes.cannot_honour(f"{OPTIONS}/per-resource", why)
    slot = slots[tasks[0].slot]
    return count * max(slot.least * slot.contents.get(kind, 0), 1)


def _check_manual_map(text: str, tasks: list[Task], slots: dict[str, Slot], least: int) -> None:
    mapped = len(taskmap.parse(text))
    exact = all(
        task.per == "total" or (task.per == "per_slot" and slots[task.slot].exact) for task in tasks
    )
    if mapped < least or (exact and mapped != least):
        why = f"it places {mapped} tasks, but the job has {least}"
        raise JobspecError.at(f"{OPTIONS}/taskmap/value", why)
