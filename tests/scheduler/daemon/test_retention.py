"""Which ended jobs are deleted, and when, on virtual time."""

import pytest

from skerry.scheduler.node.launch.output import archive_directory, kept_path
from skerry.scheduler.store import ended
from skerry.scheduler.store.search import JobQuery

HOUR, YEAR = 3600, 365 * 86400


def run_one(rig):
    rig.nodes.end(job := rig.submit())
    return job


def kept(rig, jobs):
    return [job for job in jobs if rig.stored(job)]


def test_a_job_and_its_output_go_when_it_has_been_over_for_so_long(in_process):
    rig = in_process(keep_for=600)
    active, over = rig.submit(), rig.submit()
    output = kept_path(rig.state, over, "stdout")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.touch()
    (archives := archive_directory(rig.state, over)).mkdir(parents=True)
    (archives / "1.0").touch()
    rig.time.advance(300)
    rig.nodes.end(over)

    rig.time.advance(595)
    assert rig.stored(over) and output.exists() and archives.exists()
    rig.time.advance(11)
    assert kept(rig, [active, over]) == [active] and not output.exists()
    assert not archives.exists()


def test_the_first_to_end_go_first_but_not_before_a_waiter_could_see_them(in_process):
    rig = in_process(keep_jobs=1)
    jobs = [rig.submit() for _ in range(3)]
    rig.time.advance(1)
    for job in reversed(jobs):
        rig.nodes.end(job)

    rig.time.advance(4.5)
    assert kept(rig, jobs) == jobs
    rig.time.advance(5)
    assert kept(rig, jobs) == jobs[:1]


def test_retention_goes_by_true_ages_and_by_the_true_order_of_ends(in_process):
    rig, jobs = in_process(keep_for=HOUR, keep_jobs=2), []
    for by in -50 * YEAR, 2 * HOUR, 50 * YEAR:
        jobs.append(run_one(rig))
        rig.time.step(by)
    rig.restart()

    rig.time.advance(HOUR - 10)
    assert kept(rig, jobs) == jobs[1:]
    rig.time.advance(20)
    assert kept(rig, jobs) == []


def test_a_reboot_into_a_clock_that_is_ahead_deletes_no_job_early(in_process):
    rig = in_process(keep_for=HOUR, keep_jobs=2)
    jobs = [run_one(rig) for _ in range(3)]
    rig.stop(kill=True)
    rig.time.reboot(YEAR)
    rig.start()
    rig.time.advance(60)
    assert kept(rig, jobs) == jobs[1:]

    rig.time.step(-YEAR)  # as NTP would
    rig.time.advance(60)
    assert kept(rig, jobs) == jobs[1:]


def test_a_power_cut_takes_little_of_an_idle_daemons_time_off_a_jobs_age(in_process):
    rig = in_process(keep_for=2000)
    job = run_one(rig)
    rig.time.advance(1900)
    rig.stop(kill=True)
    rig.time.reboot(60)
    rig.start()

    rig.time.advance(710)
    assert not rig.stored(job)


def test_a_sweep_that_fails_is_logged_and_tried_again(in_process, caplog):
    rig = in_process(keep_for=10)
    job = run_one(rig)
    rig.break_disk()
    rig.time.advance(20)
    assert rig.stored(job) and "cannot delete old jobs" in caplog.text

    rig.mend_disk()
    rig.time.advance(5)
    assert not rig.stored(job)


@pytest.mark.parametrize("crashes", [True, False])
def test_grants_go_although_their_deletion_was_cut_short(in_process, monkeypatch, crashes):
    def grants():
        return len(rig.store.database.execute("SELECT id FROM grants").fetchall())

    monkeypatch.setattr(ended, "_MOST_GRANTS", 2)
    rig = in_process(keep_for=HOUR)
    jobs = [rig.submit(memory=f"{size}MB") for size in range(1, 8)]
    for job in jobs:
        rig.nodes.end(job)
    next(ended.remove(rig.store.database, ended.after(rig.store.database, 0).jobs))
    assert kept(rig, jobs) == [] and grants() == 5

    if crashes:
        rig.stop(kill=True)
        rig.start()
    rig.time.advance(6)
    assert grants() == 0


def test_an_owner_that_goes_before_its_jobs_leaves_the_tree_around_it_whole(in_process):
    rig = in_process(keep_jobs=1)

    def submit_in(owner, **jobspec):
        return rig.run(rig.daemon.submit(rig.submission(jobspec, parent=owner)))[0]

    outer = rig.submit(cores=4, nested=True)
    inner = submit_in(outer, cores=2, nested=True)
    held = submit_in(inner, dependencies=["begin-time:4e9"])
    rig.nodes.end(inner)  # One commit ends both, and the owner's step is its first.
    rig.time.advance(11)
    assert kept(rig, [inner, held]) == [held]

    last = run_one(rig)
    rig.time.advance(11)

    assert kept(rig, [held, last]) == [last]
    assert rig.store.reader.jobs(JobQuery(9, parent=outer, tree=True)) == []
    assert not rig.store.database.execute("SELECT * FROM nesting").fetchall()


def test_a_dependency_stays_met_after_its_job_is_deleted_and_the_daemon_restarts(in_process):
    rig = in_process(keep_for=10)
    first, second = run_one(rig), rig.submit()
    job = rig.submit(dependencies=[f"afterok:{first}", f"afterok:{second}"])
    rig.time.advance(20)
    rig.restart()
    rig.nodes.end(second)

    assert not rig.stored(first) and rig.states(job) == ["RUN"]
