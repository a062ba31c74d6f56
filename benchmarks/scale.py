"""100,000 jobs waiting and 1,000,000 finished, beside an empty daemon: python -m benchmarks.scale

The finished jobs are 1,000 that really ran, copied in SQL. The waiting ones are all different,
and wait because the node is drained, except while launches are timed.
"""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.rig import TRUE, Daemon, scratch, serving
from benchmarks.rounds import medians, milliseconds, report
from skerry.jobspec.builder import build

OPTIONS = ("--containment", "off")
SEEDS, FINISHED, WAITING = 1000, 1_000_000, 100_000
LAUNCHES = 1000


def multiply_history(path: Path) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        ((first, last),) = database.execute("SELECT min(id), max(id) FROM jobs")
        ((last_seq,),) = database.execute("SELECT max(seq) FROM events")
        copies = range(1, FINISHED // SEEDS)
        shifts = [{"ids": (last - first + 1) * n, "events": last_seq * n} for n in copies]
        listed = "(SELECT json_group_array(value + :ids) FROM json_each(jobs))"
        for table, changed in {
            "submissions": {"id": "id + :ids", "last": "last + :ids"},
            "templates": {
                "id": "id + :ids",
                "last": "last + :ids",
                "submission": "submission + :ids",
            },
            "jobspecs": {"id": "id + :ids"},
            "jobs": {"id": "id + :ids", "jobspec": "jobspec + :ids"},
            "appends": {"job": "job + :ids", "seq": "seq + :events"},
            "events": {"seq": "seq + :events", "jobs": listed},
        }.items():
            names = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join(changed.get(name, name) for name in names)
            database.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
            sql = f"INSERT INTO {table} SELECT {columns} FROM seed_{table}"
            database.executemany(sql, shifts)


def sweep(numbers: range) -> dict[str, object]:
    return {"jobspecs": [build(["true", str(n)], duration=60 + n, name=f"j{n}") for n in numbers]}


def set_drained(daemon: Daemon, drained: bool) -> None:
    daemon.call("POST", f"/v1/nodes/{daemon.node}/{'drain' if drained else 'undrain'}")


def launch_milliseconds(daemon: Daemon) -> float:
    set_drained(daemon, False)
    rate = daemon.run_copies(LAUNCHES, "?urgency=20")
    set_drained(daemon, True)
    return 1000 / rate


def submit_impossible(daemon: Daemon) -> None:
    with suppress(AssertionError):
        daemon.call("POST", "/v1/jobs", build(["true"], cores=100_000))


CASES: dict[str, Callable[[Daemon], float]] = {
    "a submit": lambda d: milliseconds(lambda: d.call("POST", "/v1/jobs", TRUE)),
    "a refusal": lambda d: milliseconds(lambda: submit_impossible(d)),
    "a page of 100": lambda d: milliseconds(lambda: d.call("GET", "/v1/jobs"), 50),
    "a page of finished": lambda d: milliseconds(
        lambda: d.call("GET", "/v1/jobs?state=inactive"), 50
    ),
    "a launch": launch_milliseconds,
}


def compare(empty: Daemon, full: Daemon) -> None:
    for name, case in CASES.items():
        both = {"empty": lambda case=case: case(empty), "full": lambda case=case: case(full)}
        report(f"ms for {name}", medians(both), "empty")


def main() -> None:
    with scratch() as directory, serving(*OPTIONS) as empty:
        empty.run_copies(100)
        set_drained(empty, True)
        with closing(Daemon(directory, OPTIONS)) as daemon:
            daemon.wait(daemon.call("POST", "/v1/jobs/bulk", sweep(range(SEEDS)))["ids"][-1])
            while daemon.call("GET", "/v1/jobs?state=active")["jobs"]:
                time.sleep(0.1)
            set_drained(daemon, True)
        multiply_history(directory / "state" / "skerry.db")
        with closing(Daemon(directory, OPTIONS)) as daemon:
            for first in range(0, WAITING, 10_000):
                daemon.call("POST", "/v1/jobs/bulk", sweep(range(first, first + 10_000)))
            compare(empty, daemon)
            print(f"peak memory: {daemon.peak_megabytes():.0f} MB")
        start = time.perf_counter()
        with closing(Daemon(directory, OPTIONS)) as daemon:
            seconds = time.perf_counter() - start
            print(f"restart: {seconds:.1f} s, {daemon.peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main()
