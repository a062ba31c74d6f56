"""The table of a job's steps."""

import pytest

from skerry.scheduler.core.transitions import TRANSITIONS, InvalidTransitionError, take_step
from skerry.scheduler.model.eventlog import EVENT_NAMES
from skerry.scheduler.model.job import JobState
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import machine


def test_a_step_that_its_state_does_not_allow_fails_with_the_jobs_history():
    bench = Bench(machine(1))
    job = bench.submit("slot>core")
    bench.advance(7)
    bench.cancel(job)

    with pytest.raises(InvalidTransitionError) as caught:
        take_step(job, "alloc", 8)

    assert str(caught.value) == (
        f"job {name(job)} cannot take the step 'alloc' in CLEANUP, in attempt 1; "
        "its history is submit at 0.000, alloc at 0.000, exception at 7.000"
    )
    assert job.state == "CLEANUP"


def test_every_entry_after_submission_is_a_step():
    assert set(EVENT_NAMES) - TRANSITIONS.keys() == {"submit", "validate"}


def test_a_job_ends_only_through_cleanup_and_then_takes_no_step():
    moves = {move for step in TRANSITIONS.values() for move in step.items()}

    assert {before for before, after in moves if after is JobState.INACTIVE} == {JobState.CLEANUP}
    assert JobState.INACTIVE not in {before for before, _ in moves}
