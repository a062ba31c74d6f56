"""Flux's options for a job, and the jobspec that they stand for.

Values stay text until a jobspec is written, since `{cc}` may stand in any of them.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from skerry.api.submit import Document, submitter
from skerry.api.submit.added_files import AddedFiles
from skerry.api.text import arguments
from skerry.api.text.arguments import Option, at_least_one, group, parsed_later, whole_number
from skerry.jobspec import duration, limits, requires, signals, size
from skerry.jobspec.builder import build
from skerry.jobspec.environment import is_utf8, packed, unpacked, without_defaults
from skerry.jobspec.errors import FormatError, JobspecError, SkerryError, quote

# By their names in `build`. Their parsers are called later.
_AMOUNTS = {
    "nodes": Option("-N --nodes N", "nodes; whole ones without -n (default: any)", at_least_one),
    "tasks": Option("-n --ntasks N", "tasks (default: 1, or one on each node)", at_least_one),
    "cores": Option("-c --cores-per-task N", "cores for each task (default: 1)", at_least_one),
    "gpus": Option("-g --gpus-per-task N", "GPUs for each task (default: 0)", whole_number),
    "memory": Option("--mem SIZE", "for each task, such as 8GB (default: none booked)", size.parse),
    "gpu_memory": Option(
        "--gpu-mem SIZE",
        "a share of one GPU; with -g, the least memory of each (default: none)",
        size.parse,
    ),
    "mig": Option("--mig PROFILE", "a MIG slice for each task: 1g.10gb, or any (default: none)"),
    "gpu_model": Option("--gpu-model NAME", "only GPUs of this model, such as A100"),
}
_CAUSES = ("failure", "node-loss", "timeout")
WAITABLE = "waitable"  # the tag that stands for Flux's flag
_PER_RESOURCE = ("cores", "tasks-per-node", "tasks-per-core", "gpus-per-node")
_FLUX_FLAGS = (WAITABLE, "debug", "novalidate")


def _taskmap(text: str) -> str:
    scheme, has_value, value = text.partition(":")
    return "taskmap=" + json.dumps({"scheme": scheme} | ({"value": value} if has_value else {}))


def _tags(text: str) -> list[str]:
    return [flag for flag in arguments.words_of("flag", _FLUX_FLAGS, text) if flag == WAITABLE]


_repeated = partial(Option, action="append", default=[])
_JOB = group(
    "the job",
    Option("-t --time-limit TIME", f"{arguments.TIME_LIMIT_HELP} (default: the queue's, or none)"),
    Option("--job-name NAME", "default: the program's name"),
    _repeated("--requires TEST", "only such nodes: 'ssd and not host:node[0-3]'"),
    Option("--cwd DIR", "where the tasks start (default: here)"),
    Option("--image IMAGE", "a container for each task: ubuntu:24.04, ./tool.sif (default: none)"),
    _repeated(
        "--env RULE",
        "in order: NAME=VALUE sets, --env=-PATTERN removes, PATTERN copies again, ^FILE reads "
        "rules (default: a copy of this environment)",
    ),
    _repeated(
        "--rlimit RULE",
        "in order: stack=unlimited sets a limit, --rlimit='-*' removes those that match, memlock "
        "copies one (default: a copy of this shell's limits)",
    ),
    Option("--input FILE", "each task's stdin (default: that of `run`, or else empty)"),
    Option("--pty", "give task 0 a terminal; Ctrl-\\ leaves it, and `attach` goes back"),
    Option("--detach-timeout TIME", "end it once left for so long (default: the queue's, or 1h)"),
    Option(
        "--output FILE",
        "send output to a file such as 'out-{{id}}.txt'; paths start at the job's directory, and "
        "those of --input and --error take tags too (default: it is kept with the job)",
    ),
    Option("--error FILE", "send stderr to a file of its own (default: as for stdout)"),
    _repeated("--port NAME", "a free TCP port, in SKERRY_PORT_NAME (default: none)"),
    Option("-l --label-io", "start each line with its task's rank"),
    _repeated("-o --setopt KEY[=VALUE]", "such as cpu-affinity=per-task (default VALUE: 1)"),
    setattr=[],
)
_FILES = group(
    "files in and out",
    _repeated(
        "--add-file [NAME=]PATH",
        "copy a file or a directory into the job's temporary directory (default: none)",
    ),
    Option("--scratch", "start there, with a login's environment and nothing of this machine's"),
    _repeated("--keep GLOB", "keep these files of the job's, for `fetch` (default: none)"),
)
_SCHEDULING = group(
    "when it runs",
    Option("-q --queue NAME", "one of `skerry queues` (default: the default queue)"),
    _repeated(
        "--dependency SCHEME:VALUE",
        "afterok:ID, afternotok:ID, afterany:ID, afterstart:ID, afterexcept:ID, begin-time:EPOCH, "
        "or singleton, for one of your jobs of this name at a time (default: none)",
    ),
    Option("--begin-time WHEN", "not before +90m, 22:00, or 2030-01-31T22:00 (default: now)"),
    Option("--retries N", "try again at most this often (default: 0)"),
    Option("--retry-on CAUSES", f"of {','.join(_CAUSES)} (default: the first two)"),
    Option("--retry-delay TIME", "before the first retry, then longer; in seconds (default: 1s)"),
    Option(
        "--preemptible-after TIME",
        "yield to more urgent jobs after running this long, and wait again; 0, or with a unit "
        "(default: never)",
    ),
    Option(
        "--on-end COMMAND",
        "a shell command, run as a small job when it, or all of its copies, has ended in any way; "
        "it gets SKERRY_ENDED_JOB and SKERRY_ENDED_RESULT (default: none)",
    ),
    Option("--signal SIGNAL@TIME", "send it so long before the limit (halves default to USR1@60s)"),
    Option("--grace TIME", "from SIGTERM to SIGKILL: seconds, or such as 2m (default: 5s)"),
)
FLUX_OPTIONS = group(  # Each is another way to write one of ours, or has no effect.
    "Flux's other options",
    _repeated("-S --setattr KEY[=VALUE]"),
    _repeated("-B --bank NAME", parse='bank="{}"'.format, dest="setattr"),
    _repeated("--env-remove PATTERN", parse="-{}".format, dest="env"),
    _repeated("--env-file FILE", parse="^{}".format, dest="env"),
    _repeated("--taskmap SCHEME[:VALUE]", parse=_taskmap, dest="setopt"),
    Option(f"--flags {WAITABLE}", parse=_tags, action="extend", dest="tag"),
    Option("--quiet", "print no ids"),
    Option("-u --unbuffered -v --verbose", "no effect"),
)
PER_RESOURCE = group(
    "resources in all (not with -n, -c or -g)",
    *(Option(f"--{name} N", dest=f"all {name}") for name in _PER_RESOURCE),
)


def options(unit: str) -> list[arguments.Arguments]:
    """Return a job's options. Amounts count for each `unit`: a task, or an instance's slot."""
    amounts = []
    for name, amount in _AMOUNTS.items():
        flags = [flag.replace("task", unit) for flag in amount.names] + amount.names
        synopsis = " ".join([*dict.fromkeys(flags), amount.how["metavar"]])
        amounts.append(Option(synopsis, str(amount.help).replace("task", unit), dest=name))
    title = "resources (not with -f)" if unit == "task" else "resources"
    exclusive = Option("-x --exclusive", "whole nodes, shared with no other job")
    return [group(title, *amounts, exclusive), _JOB, _FILES, _SCHEDULING]


class JobspecWriter:
    """Turns options into jobspecs. It reads files and environment once, however many copies."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._files = _read_files(args) if args.files else []
        self._inherited = {} if args.scratch else without_defaults(os.environ)
        self._added = AddedFiles()

    def __call__(self, args: argparse.Namespace) -> list[Document]:
        settings = _settings(args) | {"files": self._added.entries(args.add_file)}
        if self._files:
            given = _build(["unused"], cwd=args.cwd and _absolute(args.cwd), **settings)
            system = _with_attributes(given, args)["attributes"]["system"]
            if args.time_limit is None:
                del system["duration"]
            return [self._file_with_options(file, system, args.env) for file in self._files]
        copied = submitter.variables_for(self._inherited, settings["shell_options"])
        amounts = {
            name: parsed_later(args, _flag(name), amount.parse, text)
            for name, amount in _AMOUNTS.items()
            if (text := getattr(args, name)) is not None
        }
        jobspec = _build(
            args.command,
            **amounts,
            exclusive=args.exclusive,
            cwd=None if args.scratch else _absolute(args.cwd or ""),
            environment=submitter.apply_env_rules(copied, args.env),
            **settings,
        )
        return [_with_attributes(jobspec, args)]

    def _file_with_options(self, jobspec: Document, given: Document, rules: list[str]) -> Document:
        attributes = jobspec["attributes"] or {}
        written = attributes.get("system") or {}
        system = _merged(written, given)
        if "constraints" in given and "constraints" in written:
            system["constraints"] = {"and": [written["constraints"], given["constraints"]]}
        if "files" in given:  # An entry is replaced whole.
            system["files"] = written.get("files", {}) | given["files"]
        for key in given.keys() & {"dependencies", "keep"}:
            system[key] = written.get(key, []) + given[key]
        if rules:
            options = system.get("shell", {}).get("options", {})
            start = written.get("environment", submitter.variables_for(self._inherited, options))
            system["environment"] = packed(submitter.apply_env_rules(unpacked(start), rules))
        return {**jobspec, "attributes": {**attributes, "system": system}} if system else jobspec


def _read_files(args: argparse.Namespace) -> list[Document]:
    from skerry.api.submit import jobspec_file  # loads the validators

    flags = [_flag(name) for name in _AMOUNTS if getattr(args, name) is not None]
    if flags := flags + ["-x"] * args.exclusive:
        args.usage_error(f"{', '.join(flags)} cannot go with -f: the file names its resources")
    return [document for _, document in jobspec_file.load_all(args.files)]


def _build(command: list[str], **options: Any) -> Document:
    try:
        return build(command, **options)
    except JobspecError as error:
        pointer, message = error.faults[0]
        raise SkerryError(f"{_flag(pointer.lstrip('/'))}: {message}") from error


def _flag(name: str) -> str:
    return _AMOUNTS[name].names[0] if name in _AMOUNTS else f"--{name}"


def _settings(args: argparse.Namespace) -> Document:
    settings = {"name": args.job_name, "shell_options": _shell_options(args), "ports": args.port}
    settings |= {"scratch": args.scratch, "keep": args.keep}
    if args.time_limit is not None:
        settings["duration"] = parsed_later(args, "-t", duration.parse_limit, args.time_limit)
    if args.requires:
        # Flux joins them with spaces, which lets an `or` in one reach into the next.
        text = " and ".join(f"({each})" if args.requires[1:] else each for each in args.requires)
        settings["constraint"] = parsed_later(args, "--requires", requires.parse, text)
    return settings


def _with_attributes(jobspec: Document, args: argparse.Namespace) -> Document:
    attributes = _merged(jobspec["attributes"], {"system": _scheduling_attributes(args)})
    for text in args.setattr:
        key, value = parsed_later(args, "--setattr", _setting, text)
        key = key.removeprefix("attributes.")
        is_whole = key.startswith(("system.", "user."))
        attributes = _merged(attributes, _nested(key if is_whole else f"system.{key}", value))
    return jobspec | {"attributes": attributes}


def _absolute(directory: str) -> str:
    try:
        whole = Path(directory).absolute()
        path = os.path.realpath(whole) if ".." in whole.parts else str(whole)  # It becomes PWD.
    except FileNotFoundError:
        raise SkerryError("this directory has been removed; give another with --cwd") from None
    if not is_utf8(path):
        raise SkerryError(f"{path} is not UTF-8; give another directory with --cwd")
    return path


def _shell_options(args: argparse.Namespace) -> Document:
    files = {"input.stdin": args.input, "output.stdout": args.output, "output.stderr": args.error}
    settings: list[tuple[str, object]] = [
        (key, {"type": "file", "path": path})
        for key, path in files.items()
        if path not in (None, "none", "kvs")  # as in Flux
    ]
    if args.image is not None:
        settings.append(("container.image", args.image))
    if args.pty:
        settings.append(("pty.interactive", True))
    if args.label_io:
        settings += [("output.stdout.label", True), ("output.stderr.label", True)]
    if named := parsed_later(args, "--rlimit", submitter.rlimits, ",".join(args.rlimit)):
        settings.append(("rlimit", named))  # Unlike those that are copied, they outrank a file's.
    settings += [parsed_later(args, "-o", _setting, text) for text in args.setopt]
    options: Document = {}
    for key, value in settings:
        options = _merged(options, _nested(key, value))
    return options


def _nested(dotted: str, value: object) -> object:
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def _setting(text: str) -> tuple[str, object]:
    key, has_value, value = text.partition("=")
    if "" in key.split(".") or key.count(".") > limits.NESTING:
        raise FormatError(f"expected KEY or KEY=VALUE, not {quote(text)}")
    if not has_value:
        return key, 1
    if key in ("umask", "group") and value.isdigit():
        return key, value
    with suppress(ValueError, RecursionError):
        return key, json.loads(value, parse_constant=str)
    return key, value


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _scheduling_attributes(args: argparse.Namespace) -> Document:
    """Return what the options on when a job runs set in `attributes.system`."""
    for name, text in ("--retry-on", args.retry_on), ("--retry-delay", args.retry_delay):
        if text is not None and args.retries is None:
            args.usage_error(f"{name} goes with --retries")
    parsers: dict[str, Callable[[str], Any]] = {
        "queue": str,
        "retries": whole_number,
        "retry-on": partial(arguments.words_of, "cause", _CAUSES),
        "retry-delay": _finite,
        "preemptible-after": _time_with_unit,
        "grace": _finite,
        "on-end": str,
        "detach-timeout": _time_with_unit,
    }
    system = {
        name: parsed_later(args, f"--{name}", parse, text)
        for name, parse in parsers.items()
        if (text := getattr(args, name.replace("-", "_"))) is not None
    }
    dependencies = [_dependency(text) for text in args.dependency]
    if args.begin_time is not None:
        future = partial(arguments.moment, ahead=True)
        begin = parsed_later(args, "--begin-time", future, args.begin_time)
        dependencies.append({"scheme": "begin-time", "value": str(begin)})
    if dependencies:
        system["dependencies"] = dependencies
    if args.signal is not None:
        warning = parsed_later(args, "--signal", _warning_signal, args.signal)
        system["shell"] = {"options": {"signal": warning}}
    return system


def _dependency(text: str) -> dict[str, str]:
    """Parse SCHEME:VALUE?KEY=VALUE&..., where `singleton` needs no value."""
    address, _, query = text.partition("?")
    scheme, _, value = address.partition(":")
    return {**dict(parse_qsl(query)), "scheme": scheme, "value": value}


def _time_with_unit(text: str) -> float:
    seconds = _finite(text)
    if seconds and not text[-1].isalpha():  # minutes after -t, but seconds in a jobspec
        raise FormatError(f"give {quote(text)} a unit, as in {text}s or {text}m")
    return seconds


def _warning_signal(text: str) -> Document:
    """Parse SIGNAL@TIME. As in Flux, either half may be left out, and a bare time is seconds."""
    name, _, left = text.partition("@")
    return {"signum": signals.parse(name or "USR1"), "timeleft": _finite(left or "60")}


def _finite(text: str) -> float:
    if (seconds := duration.parse(text)) == float("inf"):
        raise FormatError(f"expected a length of time, not {quote(text)}")
    return seconds


def rewrite_per_resource(args: argparse.Namespace) -> None:
    """Turn the per-resource options into slots, and the shell option that counts the tasks."""
    counts = {
        name: parsed_later(args, f"--{name}", partial(whole_number, least="gpus" not in name), text)
        for name in _PER_RESOURCE
        if (text := getattr(args, f"all {name}")) is not None
    }
    if not counts:
        return
    if args.tasks or args.cores or args.gpus:
        args.usage_error(f"--{next(iter(counts))} cannot go with -n, -c or -g")
    if {"tasks-per-node", "tasks-per-core"} <= counts.keys():
        args.usage_error("give either --tasks-per-node or --tasks-per-core")
    for kind in ("node", "core"):
        if count := counts.get(f"tasks-per-{kind}"):
            args.setopt = [f"per-resource.type={kind}", f"per-resource.count={count}", *args.setopt]
    if args.nodes is None:
        if "gpus-per-node" in counts or "cores" not in counts:
            args.usage_error(f"--{list(counts)[-1]} needs -N")
        args.tasks = str(counts["cores"])
        return
    args.gpus = str(counts.get("gpus-per-node", 0))
    if "cores" in counts:
        nodes = parsed_later(args, "-N", at_least_one, args.nodes)
        if counts["cores"] % nodes:
            args.usage_error(f"{counts['cores']} cores cannot be divided between {nodes} nodes")
        args.tasks, args.cores = args.nodes, str(counts["cores"] // nodes)
