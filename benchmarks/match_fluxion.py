"""Fluxion's side: its `resource-query` program, with its fastest policy and its own timer."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.match_work import CORES, GPUS, Outcome, Work

PROGRAM = "resource-query"
_OPTIONS = "-f grug -S CA -P first -F rv1_nosched -p ALL:core,ALL:node -e -d"
_BATCH = 200  # commands sent before reading: they must fit in a pipe
_GRUG_KEYS = (
    ("node", "root", "int", 0),
    ("node", "type", "string", "none"),
    ("node", "basename", "string", "none"),
    ("node", "size", "long", 1),
    ("node", "subsystem", "string", "containment"),
    ("edge", "e_subsystem", "string", "containment"),
    ("edge", "relation", "string", "contains"),
    ("edge", "rrelation", "string", "in"),
    ("edge", "id_scope", "int", 0),
    ("edge", "id_start", "int", 0),
    ("edge", "id_stride", "int", 1),
    ("edge", "gen_method", "string", "MULTIPLY"),
    ("edge", "multi_scale", "int", 1),
)


class Fluxion:
    def __init__(self, process: "subprocess.Popen[str]", folder: Path) -> None:
        self.process, self._folder = process, folder
        self._files: dict[bytes, Path] = {}

    def perform(self, steps: Sequence[bytes | int], reserving: bool) -> list[tuple[float, bool]]:
        """The seconds and the success of each match."""
        verb = "allocate_orelse_reserve" if reserving else "allocate"
        commands = [
            f"cancel {step}" if isinstance(step, int) else f"match {verb} {self._file(step)}"
            for step in steps
        ]
        results: list[tuple[float, bool]] = []
        for start in range(0, len(commands), _BATCH):
            results += self._exchange(commands[start : start + _BATCH])
        return results

    def wait(self) -> None:
        """Until it has loaded the graph."""
        list(self._exchange([]))

    def cpu_seconds(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def _exchange(self, commands: list[str]) -> Iterator[tuple[float, bool]]:
        assert self.process.stdin and self.process.stdout
        print(*commands, "stat", sep="\n", file=self.process.stdin, flush=True)
        granted = False
        for line in self.process.stdout:
            if line.startswith("INFO: RESOURCES="):
                granted = True
            elif line.startswith("INFO: ELAPSE="):
                yield float(line.partition("=")[2]), granted
                granted = False
            elif line.startswith("INFO: Avg. Match Time"):  # the last line of `stat`
                return
            elif "ERROR" in line and "nonexistent job" not in line:  # one that it had refused
                raise RuntimeError(f"{PROGRAM} says: {line}")
        raise RuntimeError(f"{PROGRAM} ended early, with status {self.process.wait()}")

    def _file(self, jobspec: bytes) -> Path:
        if jobspec not in self._files:
            self._files[jobspec] = self._folder / f"{len(self._files)}.json"
            self._files[jobspec].write_bytes(jobspec)
        return self._files[jobspec]


@contextmanager
def started(nodes: int) -> Iterator[Fluxion]:
    with TemporaryDirectory() as name:
        recipe = Path(name) / "cluster.graphml"
        recipe.write_text(_recipe(nodes))
        command, pipe = [PROGRAM, "-L", str(recipe), *_OPTIONS.split()], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                yield Fluxion(process, Path(name))
            finally:
                process.kill()  # it would spin for ever on a closed input


def run(work: Work) -> Outcome:
    results, cpu_seconds = [], 0.0
    with started(work.nodes) as fluxion:
        fluxion.wait()
        for steps, timed, reserving in work.phases:
            cpu_before = fluxion.cpu_seconds()
            matches = fluxion.perform(steps, reserving)
            if timed:
                results += matches
                cpu_seconds += fluxion.cpu_seconds() - cpu_before
    seconds, granted = zip(*results, strict=True)
    return Outcome(seconds, granted, cpu_seconds)


def _recipe(nodes: int) -> str:
    """In its GRUG format. There are no sockets, as in production, which is faster for it."""
    keys = (
        f'<key id="{name}" for="{owner}" attr.name="{name}" attr.type="{kind}">'
        f"<default>{default}</default></key>"
        for owner, name, kind, default in _GRUG_KEYS
    )
    vertices = (
        f'<node id="{kind}"><data key="root">{int(kind == "cluster")}</data>'
        f'<data key="type">{kind}</data><data key="basename">{kind}</data></node>'
        for kind in ("cluster", "node", "core", "gpu")
    )
    counts = ("cluster", "node", nodes), ("node", "core", CORES), ("node", "gpu", GPUS)
    edges = (
        f'<edge source="{parent}" target="{child}"><data key="multi_scale">{count}</data></edge>'
        for parent, child, count in counts
    )
    graph = f'<graph edgedefault="directed">{"".join([*vertices, *edges])}</graph>'
    return f"<graphml>{''.join(keys)}{graph}</graphml>"
