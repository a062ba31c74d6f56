"""The SQL that finds a job's rows. `migrations/3.sql` describes the columns.

    submissions ◀── templates ◀── jobs ──▶ grants
    one a request   one a jobspec

A submission and a template have the id of their first job, and cover the ids up to their `last`.
A row of `jobs` holds only what changes. It stands for a *run*: its own job and the `more` copies
that follow, until something happens to one of them. So jobs are asked for by *spans* of ids.
"""

from collections.abc import Iterable

import msgspec

Span = tuple[int, int]  # the first and the last of some consecutive ids

# A job's state, or its result once it has ended. SQLite uses the index only for this very text.
STATE_OR_RESULT = "CASE state WHEN 'INACTIVE' THEN jobs.result ELSE state END"
IS_ACTIVE = f"{STATE_OR_RESULT} IN ('DEPEND', 'SCHED', 'RUN', 'CLEANUP')"

URGENCY = "coalesce(jobs.urgency, submissions.urgency)"
DURATION = "coalesce(jobs.duration, templates.duration)"

WITH_SHARED = """
    CROSS JOIN templates ON templates.id = jobs.jobspec
    CROSS JOIN submissions ON submissions.id = templates.submission
"""
# A job that has been queued again has no grant until it runs again.
WITH_GRANT = "LEFT JOIN grants ON grants.id = jobs.grant AND t_run IS NOT NULL"


def run_of(job: str) -> str:
    """Return SQL for the id of the only row that may hold that job, or 0."""
    return f"coalesce((SELECT max(id) FROM jobs WHERE id <= {job}), 0)"


IS_THE_JOB = f"jobs.id = {run_of(':job')} AND jobs.id + more >= :job"

# The rows that hold any job of `:spans`, and the first and last such job of each.
_FROM = "CAST(span.key AS INTEGER)"
IN_SPANS = f"""
    json_each(:spans) AS span CROSS JOIN jobs
    ON jobs.id BETWEEN {run_of(_FROM)} AND span.value AND jobs.id + more >= {_FROM}
"""
FIRST, LAST = f"max(jobs.id, {_FROM})", "min(jobs.id + more, span.value)"


def as_spans(spans: Iterable[Span]) -> str:
    """Return the value for `:spans`. No two may begin at the same job."""
    return as_json(dict(spans))


def as_json(value: object) -> str:
    """Return JSON as text, since SQLite's functions take no blob."""
    return msgspec.json.encode(value).decode()
