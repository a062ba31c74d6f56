"""A million jobs of format 2, migrated and then queried: python -m benchmarks.upgrade PYTHON

PYTHON is that of a release that writes format 2. It runs 1,000 jobs, each submitted by itself,
and they are copied in SQL. So nothing is shared, which is the most work for a migration.
"""

import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, Daemon, scratch
from skerry.jobspec.builder import build

OPTIONS = "--topology", GPU_NODE, "--nodes", 100, "--exec", "none"
SEEDS, JOBS = 1000, 1_000_000
_SHIFTED = {
    "jobs": {"id", "jobspec"},
    "jobspecs": {"id"},
    "allocations": {"job"},
    "tags": {"job"},
    "events": {"job"},
}
QUERIES = {
    "a page of 1,000": "/v1/jobs?limit=1000",
    "filters that each pass half, and together none": "/v1/jobs?tag=odd&name=even",
    "a state that no job has": "/v1/jobs?state=failed,run",
    "usage": "/v1/usage",
    "the timeline": "/ui/timeline?seconds=3600",
}


def write_old_store(directory: Path, python: str, jobs: int = JOBS) -> None:
    with closing(Daemon(directory, OPTIONS, python)) as daemon:
        for number in range(SEEDS):
            name = "odd" if number % 2 else "even"
            shape = {"cores": 1 + number % 8, "gpus": number % 3, "duration": 0.1, "name": name}
            daemon.call("POST", f"/v1/jobs?tag={name}", build(["run", str(number)], **shape))
        while daemon.call("GET", "/v1/jobs?state=active")["jobs"]:
            time.sleep(0.1)
    with closing(sqlite3.connect(directory / "state" / "skerry.db", isolation_level=None)) as db:
        ((first, last),) = db.execute("SELECT min(id), max(id) FROM jobs")
        shifts = [{"by": (last - first + 1) * copy} for copy in range(1, jobs // SEEDS)]
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("BEGIN")
        for table, shifted in _SHIFTED.items():
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            columns = ["NULL" if n == "seq" else f"{n} + :by" if n in shifted else n for n in names]
            db.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
            db.executemany(
                f"INSERT INTO {table} SELECT {', '.join(columns)} FROM seed_{table}", shifts
            )
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")


def main(python: str, jobs: int) -> None:
    with scratch() as directory:
        write_old_store(directory, python, jobs)
        path = directory / "state" / "skerry.db"
        before, start = path.stat().st_size >> 20, time.perf_counter()
        with closing(Daemon(directory, OPTIONS)) as daemon:
            print(
                f"a start that migrates {jobs:,} jobs: {time.perf_counter() - start:.1f} s, "
                f"{daemon.cpu_seconds():.1f} s of CPU, {daemon.peak_megabytes():.0f} MB of memory; "
                f"the file grew from {before:,} to {path.stat().st_size >> 20:,} MB"
            )
            for title, query in QUERIES.items():
                with metered(daemon) as cost:
                    daemon.read(query)
                print(f"{title}: {cost}", flush=True)
            with metered(daemon) as cost:
                daemon.call("POST", "/v1/jobs/status", {"tag": "odd"})
            print(f"the status of a tag that half have: {cost}", flush=True)
        with closing(Daemon(directory, (*OPTIONS, "--keep-jobs", jobs * 9 // 10))) as daemon:
            with metered(daemon) as cost:
                time.sleep(6)  # No job is deleted until it has been over for five seconds.
                settle(daemon, 600)
            print(f"retention deletes a tenth: {cost}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else JOBS)
