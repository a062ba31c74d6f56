"""Reads `attributes.system.shell.options`."""

import math
import posixpath
import re
import signal
from typing import Any, Literal

from skerry.jobspec import duration, idset, limits, size, taskmap, template
from skerry.jobspec.errors import (
    FormatError,
    JobspecError,
    likely,
    located,
    pointer_to,
    quote,
    suggestion,
)
from skerry.jobspec.files import check_path
from skerry.jobspec.model import Affinity, Container, ShellOptions, Stream
from skerry.jobspec.notes import Notes
from skerry.jobspec.validator import known_keys

OPTIONS = "/attributes/system/shell/options"

# Flux's other options. A job that asks for one of the second set would go wrong without it.
_WITHOUT_EFFECT = frozenset(
    {"hwloc", "nosetpgrp", "oom", "pmi-simple", "sysmon", "verbose"}
    | {"rexec", "rexec-shutdown-timeout", "coprocess-kill-timeout"}
)
_UNSUPPORTED = frozenset(
    {"coprocess", "env-expand", "initrc", "stage-in", "stop-tasks-in-exec", "userrc"}
)
KNOWN_OPTIONS = known_keys("shellOptions") | {"mpi", "pmi"} | _WITHOUT_EFFECT | _UNSUPPORTED
# The last two of each only tune how Flux sends the bytes.
_INPUT_KEYS = known_keys("shellOptions", "input") | {"batch-timeout", "limit"}
_OUTPUT_KEYS = known_keys("shellOptions", "output") | {"batch-timeout", "client"}
_PMI_1 = frozenset({"simple", "pmi1", "pmi2"})  # Flux's names for its one server
_AFFINITY_MODES = "on", "off", "per-task"
_SLURM_TAGS = {
    "j": "{{id}}", "J": "{{id}}", "A": "{{id}}", "a": "{{id}}, or {cc} with --cc", "x": "{{name}}",
    "N": "{{node.name}}", "n": "{{node.id}}", "t": "{{task.id}}", "u": "the user's name",
}  # fmt: skip
# Those, but for a URL's escapes, such as %3A and %20; and our id, as a Python f-string leaves it.
_NOT_A_TAG = re.compile(
    rf"%(?![0-9]A|A[0-9])(?:0?[1-9]|10)?([{''.join(_SLURM_TAGS)}])(?![a-zA-Z])"
    r"|(?<![{$])\{(?:job)?id\}"
)
_HEX_MASK = re.compile(r"0x[0-9a-fA-F]+(?:,(?:0x)?[0-9a-fA-F]{0,8})*+")
_REGISTRY = "docker://"


def read_shell_options(options: dict[str, Any]) -> tuple[ShellOptions, Notes]:
    notes = Notes()
    _note_other_options(options, notes)
    output = options.get("output", {})
    notes.refuse_unknown(f"{OPTIONS}/output", output, _OUTPUT_KEYS)
    stdout = _stream(output, "stdout", Stream(), notes)
    per_resource = options.get("per-resource")
    container = options.get("container")
    shell = ShellOptions(
        stdin=_stdin(options.get("input", {}), notes),
        stdout=stdout,
        stderr=_stream(output, "stderr", stdout if stdout.path else Stream(), notes),
        append=output.get("mode") == "append",
        output_limit=_output_limit(output.get("limit", 0)),
        cpu_affinity=_affinity(options, "cpu-affinity", notes),
        gpu_affinity=_affinity(options, "gpu-affinity", notes),
        gpu_uuids=options.get("gpu-ids") == "uuid",
        per_resource=per_resource and (per_resource["type"], int(per_resource.get("count", 1))),
        rlimits=_rlimits(options.get("rlimit", {})),
        umask=_umask(options["umask"], notes) if "umask" in options else None,
        group=_group(options["group"], notes) if "group" in options else None,
        exit_timeout=_exit_timeout(options["exit-timeout"]) if "exit-timeout" in options else None,
        exit_on_error=bool(options.get("exit-on-error")),
        signal=_signal(options["signal"]) if "signal" in options else None,
        taskmap=_taskmap(options["taskmap"], notes) if "taskmap" in options else None,
        container=container and _container(container),
        pmi=_pmi(options["pmi"], notes) if "pmi" in options else None,
        torch=bool(options.get("torch")),
        sent_stdin=_sent_stdin(options.get("input", {}).get("stdin", {})),
        terminal=_terminal(options["pty"], notes) if options.get("pty") else None,
    )
    if shell.terminal and (shell.stdin or shell.sent_stdin):
        notes.cannot_honour(f"{OPTIONS}/input", "a job with a terminal takes its input from that")
    if shell.terminal and shell.stdout.path:
        notes.warn(f"{OPTIONS}/output", "task 0 writes to its terminal, and not to this file")
    return shell, notes


def _note_other_options(options: dict[str, Any], notes: Notes) -> None:
    notes.refuse_mistaken(OPTIONS, options, KNOWN_OPTIONS)
    for name, value in options.items():
        if name in _UNSUPPORTED and value not in (0, None):
            notes.cannot_honour(f"{OPTIONS}/{name}", f"the shell option {name!r} is not supported")
        # In Flux, `mpi` loads settings for a kind of MPI. "none" loads none, and leaves PMI on.
        elif name in _WITHOUT_EFFECT or (name == "mpi" and value != "none"):
            notes.warn(f"{OPTIONS}/{name}", "this option of Flux's shell has no effect here")


def _pmi(written: Any, notes: Notes) -> bool:
    """Read the `pmi` option, which as in Flux is a list of the servers to offer."""
    if not isinstance(written, str):  # a bare flag
        return bool(written)
    names = {name.strip() for name in written.split(",")}
    is_served = not names.isdisjoint(_PMI_1)
    for name in sorted(names - _PMI_1 - {"off", "none", ""})[:1]:
        hint = "Skerry serves only PMI-1 ('simple'); start Open MPI programs with its mpirun"
        note = notes.warn if is_served else notes.cannot_honour
        note(f"{OPTIONS}/pmi", f"{quote(name)} is not supported: {hint}")
    return is_served


def _stdin(inputs: dict[str, Any], notes: Notes) -> str | None:
    pointer = f"{OPTIONS}/input/stdin"
    stdin = inputs.get("stdin", {})
    notes.refuse_unknown(f"{OPTIONS}/input", inputs, _INPUT_KEYS)
    notes.refuse_unknown(pointer, stdin, known_keys("shellOptions", "input", "stdin"))
    return _file_path(stdin, pointer, "service", notes)


def _sent_stdin(stdin: dict[str, Any]) -> Literal["piped", "typed"] | None:
    if stdin.get("type") != "service":
        return None
    return "typed" if stdin.get("interactive") else "piped"


def _terminal(written: Any, notes: Notes) -> tuple[int, int] | None:
    """Read the `pty` option. Only Flux's interactive kind is served."""
    pointer = f"{OPTIONS}/pty"
    if not (isinstance(written, dict) and written.get("interactive")):
        notes.cannot_honour(pointer, "only pty.interactive is supported, which --pty sets")
        return None
    notes.refuse_unknown(pointer, written, ("interactive", "rows", "columns"))
    rows, columns = written.get("rows", 0), written.get("columns", 0)
    if not all(type(each) is int and 0 <= each <= 0xFFFF for each in (rows, columns)):
        notes.cannot_honour(pointer, "expected rows and columns from 0 to 65535")
        return None
    return rows, columns


def _stream(output: dict[str, Any], name: str, default: Stream, notes: Notes) -> Stream:
    pointer = f"{OPTIONS}/output/{name}"
    stream = output.get(name, {})
    notes.refuse_unknown(pointer, stream, known_keys("stream"))
    if stream.get("buffer", {}).get("type") == "line":
        notes.warn(f"{pointer}/buffer", "has no effect: output is written as it comes")
    if "type" in stream or "path" in stream:
        default = Stream(_file_path(stream, pointer, "kvs", notes))
    return Stream(default.path, bool(stream.get("label", default.label)))


def _file_path(stream: dict[str, Any], pointer: str, fileless: str, notes: Notes) -> str | None:
    kind = stream.get("type", "file" if "path" in stream else fileless)
    if kind == "file":
        check_file_path(stream.get("path", ""), f"{pointer}/path", notes)
        return str(stream["path"])
    if kind != fileless:
        why = f"the type {quote(kind)} is not supported; {suggestion(kind, ['file', fileless])}"
        notes.cannot_honour(f"{pointer}/type", why)
    elif "path" in stream:
        notes.cannot_honour(f"{pointer}/path", "a path needs the type 'file'")
    return None


def check_file_path(path: str, pointer: str, notes: Notes) -> None:
    """Check the path of a standard stream, which may hold tags."""
    check_path(path, pointer)
    if "{" not in path and "%" not in path:
        return
    for tag in sorted(template.tags(path) - template.KNOWN_TAGS):
        match = tag.strip() if tag.strip() in template.KNOWN_TAGS else None
        match = match or likely(tag, template.KNOWN_TAGS)
        hint = "did you mean {{" + match + "}}?" if match else "expected one such as {{id}}"
        raise JobspecError.at(pointer, f"unknown tag {quote('{{' + tag + '}}')}; {hint}")
    if mistake := _NOT_A_TAG.search(path):
        why = f"is not filled in here; write {_SLURM_TAGS[mistake[1] or 'j']}"
        notes.cannot_honour(pointer, f"{quote(mistake[0])} {why}")


def _output_limit(limit: float | str) -> int | None:
    if isinstance(limit, str):
        with located(f"{OPTIONS}/output/limit"):
            limit = size.parse(limit + "B" if limit.isdigit() else limit)
    return min(int(limit), limits.COUNT) or None


def _affinity(options: dict[str, Any], name: str, notes: Notes) -> Affinity:
    pointer = f"{OPTIONS}/{name}"
    text = options.get(name, "on")
    if text == "verbose" or text.startswith("verbose,") or text.endswith(",verbose"):
        notes.warn(pointer, "'verbose' has no effect")
        text = text.removesuffix("verbose").removeprefix("verbose").strip(",") or "on"
    if text in _AFFINITY_MODES:
        return Affinity(text)
    if not text.startswith("map:"):
        hint = suggestion(text, [*_AFFINITY_MODES, "map:LIST"])
        raise JobspecError.at(pointer, f"unknown value {quote(text)}; {hint}")
    with located(pointer):
        return Affinity("map", _affinity_map(text.removeprefix("map:")))


def _affinity_map(text: str) -> tuple[tuple[int, ...], ...]:
    entries = []
    remaining = limits.AFFINITY_MAP_IDS - text.count(",")
    for entry in text.split(";"):
        mask = _affinity_mask(entry) if remaining > 0 else 1
        remaining -= mask.bit_count()
        if remaining < 0:
            raise FormatError(f"the map has more than the limit of {limits.AFFINITY_MAP_IDS} ids")
        if not 0 < mask.bit_length() <= limits.CPU_NUMBER + 1:
            raise FormatError(f"{quote(entry)} must name ids from 0 to {limits.CPU_NUMBER}")
        entries.append(tuple(idset.mask_ids(mask)))
    return tuple(entries)


def _affinity_mask(entry: str) -> int:
    """Read a list in any order, or a hex mask, which hwloc writes in words of 32 bits."""
    if _HEX_MASK.fullmatch(entry):
        return int("".join(word.removeprefix("0x").zfill(8) for word in entry.split(",")), 16)
    mask = 0
    for part in entry.split(","):
        for first, last in idset.decode_runs(part):
            if last > limits.CPU_NUMBER:
                return 0
            mask |= (2 << last) - (1 << first)
    return mask


def _rlimits(written: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    rlimits = {}
    for name, value in written.items():
        if name not in limits.RLIMITS and name != "ofile":
            why = f"unknown limit; {suggestion(name, limits.RLIMITS)}"
            raise JobspecError.at(pointer_to(f"{OPTIONS}/rlimit", name), why)
        rlimits["nofile" if name == "ofile" else name] = min(int(value), (1 << 63) - 1)
    return tuple(rlimits.items())


def _umask(written: object, notes: Notes) -> int | None:
    # Not a number, which may be the mask, as Python writes 0o77, or its digits, as YAML reads 077.
    if isinstance(written, str) and re.fullmatch("(0o?)?[0-7]{1,3}", written):
        return int(written, 8)
    notes.cannot_honour(f"{OPTIONS}/umask", 'expected octal digits as text, such as "077"')
    return None


def _group(written: object, notes: Notes) -> str | None:
    if isinstance(written, str) and 0 < len(written) <= limits.NAME_LENGTH:
        return written
    notes.cannot_honour(f"{OPTIONS}/group", "expected the name of a Unix group")
    return None


def _seconds(written: float | str, pointer: str) -> float:
    with located(pointer):
        return duration.parse(written) if isinstance(written, str) else float(written)


def _exit_timeout(written: Any) -> float:
    seconds = math.inf if written == "none" else _seconds(written, f"{OPTIONS}/exit-timeout")
    return seconds if seconds <= limits.DURATION else math.inf


def _signal(written: Any) -> tuple[int, float]:
    settings = written if isinstance(written, dict) else {}  # a bare flag takes Flux's defaults
    pointer = f"{OPTIONS}/signal/timeleft"
    timeleft = _seconds(settings.get("timeleft", 60), pointer)
    if timeleft > limits.DURATION:
        raise JobspecError.at(pointer, f"expected at most {limits.DURATION} seconds")
    return int(settings.get("signum", signal.SIGUSR1)), timeleft


def _taskmap(written: dict[str, Any], notes: Notes) -> tuple[str, str]:
    pointer = f"{OPTIONS}/taskmap/value"
    scheme, value = written["scheme"], str(written.get("value", ""))
    if scheme == "cyclic":
        value = value or "1"
        if not re.fullmatch("[1-9][0-9]{0,6}", value):
            raise JobspecError.at(pointer, f"expected a stride of at least 1, found {quote(value)}")
    elif scheme == "manual":
        with located(pointer):
            if not taskmap.parse(value):
                raise FormatError("expected a task map, such as [[0,2,4,1]]")
    elif scheme == "hostfile":
        check_path(value, pointer)
    elif scheme != "block":
        hint = suggestion(scheme, ["block", "cyclic", "manual", "hostfile"])
        why = f"the scheme {quote(scheme)} is not supported; {hint}"
        notes.cannot_honour(f"{OPTIONS}/taskmap/scheme", why)
    elif value:
        notes.cannot_honour(pointer, "the scheme 'block' takes no value")
    return scheme, value


def _container(written: dict[str, Any]) -> Container:
    pointer = f"{OPTIONS}/container"
    image, runtime = written["image"], written.get("runtime")
    name = image.removeprefix(_REGISTRY)
    is_file = image.startswith(("/", "./", "../")) or (image.endswith(".sif") and name == image)
    in_registry = not is_file and "://" not in name
    if not name or name.startswith("-") or not name.isprintable() or (in_registry and " " in name):
        why = f"expected an image such as 'ubuntu:24.04' or './tool.sif', found {quote(image)}"
        raise JobspecError.at(f"{pointer}/image", why)
    if not in_registry and runtime not in (None, "apptainer"):
        why = f"only apptainer can run the image {quote(image)}"
        raise JobspecError.at(f"{pointer}/runtime", why)
    mounts = tuple(written.get("mounts", ()))
    for index, path in enumerate(mounts):
        check_path(path, where := f"{pointer}/mounts/{index}")
        if not path.startswith("/") or not posixpath.normpath(path).strip("/"):
            why = f"expected an absolute path other than '/', found {quote(path)}"
            raise JobspecError.at(where, why)
    return Container(name, in_registry, runtime if in_registry else "apptainer", mounts)
