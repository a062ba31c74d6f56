"""The result that an on-end job is told: the worst of the jobs that it has waited for."""

from skerry.scheduler.model.job import Result
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.rows import STATE_OR_RESULT

# A result's position here is stored.
_FROM_BEST = Result.COMPLETED, Result.CANCELED, Result.TIMEOUT, Result.FAILED
_ANY_WITH = f"""EXISTS (
    SELECT 1 FROM jobs INDEXED BY jobs_by_state
    WHERE {STATE_OR_RESULT} = '{{}}' AND id BETWEEN on_end.first AND on_end.last
)"""
_EACH = (f"{rank} * {_ANY_WITH.format(each)}" for rank, each in enumerate(_FROM_BEST) if rank)
_WORST = f"max(worst, {', '.join(_EACH)})"
_NOTE_WORST = f"""
    UPDATE on_end SET worst = {_WORST}
    WHERE first IN (SELECT (SELECT max(first) FROM on_end WHERE first <= value) FROM json_each(?))
"""


def worst_result(database: Database, job: int) -> Result:
    """Return the result for that on-end job."""
    (rank,) = database.execute(f"SELECT {_WORST} FROM on_end WHERE job = ?", (job,)).fetchone()
    return _FROM_BEST[int(rank)]


def remember_results(database: Database, ids: str) -> None:
    """Keep what on-end jobs must know of the jobs in that JSON list, which are about to go."""
    database.execute(_NOTE_WORST, (ids,))
