"""A batch script: its text, its directives (Flux's RFC 36), and the jobspec that runs it."""

import argparse
import codecs
import io
import os
import posixpath
import re
import shlex
import stat
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from skerry.api.submit import Document, job_options, lint, submission
from skerry.api.text import say
from skerry.api.text.arguments import Arguments, Option, command_words
from skerry.jobspec import limits
from skerry.jobspec.builder import as_file
from skerry.jobspec.errors import SkerryError, quote

_DIRECTIVE = re.compile(r"(\W*+)(skerry|SKERRY|flux|FLUX):(.*)")
# Without its colon, or in other letters. With a command's own option it is a command, left out.
_ALMOST = re.compile(
    r"#\s*(skerry|flux)[\s:]+--?(?!(?:help|version|verbose|url|parent|root|[hvp])\b)[a-z]",
    re.IGNORECASE,
)
_FOREIGN = re.compile(r"^#(SBATCH|BSUB|PBS)\s", re.MULTILINE)
_COMMENT = re.compile(r"[ \t\r]*(#|$)")
_SCRIPT = "{{tmpdir}}/script"
_MOST_BYTES = limits.DOCUMENT_BYTES // 2  # leaves room for its encoding, and the environment

_IN_DIRECTIVES: tuple[Arguments, ...] = (
    Option("--no-wait", "cancel the jobs that the script leaves (default: wait for them)"),
    *job_options.options("slot"),
    submission.SENDING,
)
OPTIONS: tuple[Arguments, ...] = (
    command_words(
        "%(prog)s [options] [SCRIPT [ARGUMENT...]]", "%(prog)s [options] --wrap COMMAND..."
    ),
    Option("--wrap", "make a script for /bin/sh of the words that follow"),
    *_IN_DIRECTIVES,
)
ALLOC_OPTIONS = (command_words("%(prog)s [options] [[--] COMMAND...]"), *_IN_DIRECTIVES)


class Directive(NamedTuple):
    """A line of options in a script."""

    where: str  # the file and the line
    is_for_flux: bool
    arguments: list[str]


class Script(NamedTuple):
    """A script's text, and a name for messages."""

    name: str
    text: str  # with bytes that are not UTF-8 as surrogates

    def as_file(self) -> Document:
        """Return the script's entry for a jobspec's `files`."""
        return as_file(self.text) | {"mode": stat.S_IFREG | 0o700}

    def directives(self) -> Iterator[Directive]:
        """Yield the directives, which must stand together with only comments between them."""
        comment, ended_at, is_in_header = None, 0, True
        for number, line in enumerate(self.text.split("\n"), 1):
            where = f"{self.name}, line {number}"
            if not (found := _DIRECTIVE.match(line)):
                if is_in_header and (almost := _ALMOST.match(line)):
                    meant = almost[1].lower()
                    raise SkerryError(f"{where}: a directive is written `# {meant}: OPTIONS`")
                is_in_header = is_in_header and bool(_COMMENT.match(line))
                if comment is not None and line.strip() and not line.lstrip().startswith(comment):
                    ended_at = ended_at or number
                continue
            if ended_at:
                raise SkerryError(f"{where}: directives must come before line {ended_at}")
            if comment is None:
                comment = found[1].strip()
            if found[1].strip() != comment:
                raise SkerryError(
                    f"{where}: the other directives start with {quote(comment)}; "
                    f"to disable this one, write `{comment} {found[2]}: # ...`"
                )
            yield Directive(where, found[2].lower() == "flux", _words(found[3], where))


def _read(path: str | None) -> Script:
    """Read a script from the file, or from standard input if there is no path."""
    name = "standard input" if path is None else path
    with open(0 if path is None else path, "rb", closefd=path is not None) as file:
        data = file.read(_MOST_BYTES + 1)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SkerryError(f"{name} is in UTF-16, which no shell reads; save it as UTF-8")
    if b"\0" in data[:256].partition(b"\n")[0]:
        raise SkerryError(f"{name} is not a script; to run a program, put --wrap before it")
    if len(data) > _MOST_BYTES:
        raise SkerryError(f"{name} is larger than a script's limit of {_MOST_BYTES >> 20} MB")
    text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" not in text:  # Else it carries an archive, of which each byte counts.
        text = text.replace("\r\n", "\n")
    if "\n" not in text:  # Else a lone CR is data. Here it would make the script one comment.
        text = text.replace("\r", "\n")
    if not text.strip():
        raise SkerryError(f"{name} is empty")
    return Script(name, text)


def _words(text: str, where: str) -> list[str]:
    if "'''" in text or '"""' in text:
        raise SkerryError(f"{where}: triple quotes are not supported; use plain ones, on one line")
    stream = io.StringIO(text)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    try:
        # As in a shell, and unlike in shlex, a comment starts only where a word would.
        while not _COMMENT.match(text, stream.tell()):
            words.append(lexer.read_token() or "")
    except ValueError as error:
        raise SkerryError(f"{where}: {str(error).lower()}") from None
    return words


def prepare(args: argparse.Namespace, *, is_for_flux: bool = False) -> list[Document]:
    """Return the script's jobspecs. One with `# flux:` directives gets a Flux instance."""
    words = args.command[args.command[:1] == ["--"] :]
    name, arguments = "batch", []
    if args.wrap and words:
        script = Script("--wrap", " ".join(words) + "\n")
        args.wrapped = words  # so that a {cc} among them gives each copy a jobspec of its own
        name = (words[0].split() or [name])[0]
    else:
        script = _read(None if words[:1] in ([], ["-"]) else words[0])
        is_for_flux |= _take_directives(script, args)
        if args.cc and not args.wrap:
            lint.check_copies(script.name, script.text)
        name, arguments = words[0] if words and words[0] != "-" else name, words[1:]
    if args.wrap:
        script = script._replace(text=f"#!/bin/sh\n{script.text}")
    args.job_name = args.job_name or posixpath.basename(name)[:255]
    args.command = ["flux", "broker"] * is_for_flux + [_SCRIPT, *arguments]
    if is_for_flux and args.output is None:
        args.output = "flux-{{id}}.out"
    jobspecs = submission.from_options(args)
    file = script.as_file()
    for jobspec, number in zip(jobspecs, args.cc or [0], strict=False):
        if args.cc and "wrapped" in args:
            file = script._replace(text=submission.with_number(script.text, number)).as_file()
        system: Document = jobspec["attributes"]["system"]
        if args.add_file and "script" in system.get("files", {}):
            args.usage_error("--add-file: the name 'script' is taken; give another with NAME=PATH")
        system["files"] = {**system.get("files", {}), "script": file}
        if not is_for_flux:
            system["nested"] = True
        if args.no_wait:
            system["no-wait"] = True
    return jobspecs


def prepare_alloc(args: argparse.Namespace) -> list[Document]:
    """Return the jobspec of an instance whose script is a command, or else the user's shell."""
    if args.command in ([], ["--"]):
        args.command, args.no_wait = [os.environ.get("SHELL") or "/bin/sh"], True
    args.pty |= os.isatty(0) and args.input is None
    jobspecs = submission.prepare(args)
    for jobspec in jobspecs:
        jobspec["attributes"]["system"]["nested"] = True
        if args.no_wait:
            jobspec["attributes"]["system"]["no-wait"] = True
    return jobspecs


def _take_directives(script: Script, args: argparse.Namespace) -> bool:
    """Fill in `args` from the directives, which yield to it. Return whether any is Flux's."""
    directives = list(script.directives())
    if not directives:
        if foreign := _FOREIGN.search(script.text):
            advice = "write `# skerry: OPTIONS`"
            say(f"warning: {script.name}: #{foreign[1]} lines have no effect; {advice}")
        return False

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            args.usage_error(f"{directive.where}: {message}")
            raise AssertionError

    parser = Parser(add_help=False)
    for add in *_IN_DIRECTIVES, job_options.FLUX_OPTIONS:
        add(parser)
    written = argparse.Namespace()
    for directive in directives:
        parser.parse_args(directive.arguments, written)
    for name, value in vars(written).items():
        given = getattr(args, name, None)
        if isinstance(given, list) and name != "cc":
            setattr(args, name, (value or []) + given)
        elif given is None or given is False:
            setattr(args, name, value)
    return any(directive.is_for_flux for directive in directives)
