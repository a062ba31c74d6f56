"""A batch script: its text, and the options that it gives in directives (Flux's RFC 36)."""

import base64
import codecs
import io
import re
import shlex
import stat
from collections.abc import Iterator
from typing import NamedTuple

from skerry.api.client.transport import Json
from skerry.jobspec import limits
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.wording import quote

_DIRECTIVE = re.compile(r"(\W*+)(skerry|SKERRY|flux|FLUX):(.*)")
# Without its colon, or in other letters. With a command's own option it is a command, left out.
_ALMOST = re.compile(
    r"#\s*(skerry|flux)[\s:]+--?(?!(?:help|version|verbose|url|parent|root|[hvp])\b)[a-z]",
    re.IGNORECASE,
)
_FOREIGN = re.compile(r"^#(SBATCH|BSUB|PBS)\s", re.MULTILINE)
_COMMENT = re.compile(r"[ \t\r]*(#|$)")
_MOST_BYTES = limits.DOCUMENT_BYTES // 2  # leaves room for its encoding, and the environment


class Directive(NamedTuple):
    where: str  # the file and the line
    is_for_flux: bool
    arguments: list[str]


class Script(NamedTuple):
    name: str
    text: str  # with bytes that are not UTF-8 as surrogates

    def as_file(self) -> Json:
        """Its entry in a jobspec's `files`."""
        file = {"mode": stat.S_IFREG | 0o700, "data": self.text, "encoding": "utf-8"}
        if is_utf8(self.text):
            return file
        data = base64.b64encode(self.text.encode(errors="surrogateescape")).decode()
        return file | {"data": data, "encoding": "base64"}

    def foreign_directive(self) -> str | None:
        """How the lines begin that another scheduler would take its options from."""
        found = _FOREIGN.search(self.text)
        return f"#{found[1]}" if found else None

    def directives(self) -> Iterator[Directive]:
        """They stand together, with only comments between them."""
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
            yield Directive(where, found[2].lower() == "flux", _arguments(found[3], where))


def read(path: str | None) -> Script:
    """From standard input if there is no path."""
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


def _arguments(text: str, where: str) -> list[str]:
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
