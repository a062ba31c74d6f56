from skerry.jobspec import constraint
from skerry.scheduler.model.events import ClockTicked, JobsSubmitted, PartFailed, open_parts
from skerry.scheduler.queue.groups import joint_request
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import cluster, copies, machine, request

CPU, GPU = "slot>core[3]", "slot>(core,gpu)"


def pair(bench, together="anywhere", duration=0, **options):
    jobs = bench.job(CPU, duration), bench.job(GPU, duration, **options)
    return bench.submit_all(*jobs, together=together)


def ranks(*jobs):
    return [grant.rank for job in jobs for grant in job.allocation.grants]


def test_no_job_of_a_group_starts_until_all_can():
    bench = Bench(machine(8, 1))
    holder = bench.submit(GPU)
    cpu, gpu = pair(bench)
    assert cpu.state == "SCHED"
    reason = bench.why(cpu)
    assert (reason["resource"], reason["held_by"]) == ("gpu", [name(holder)])
    assert reason["message"].startswith("its group of 2 starts together, and job 2: needs 1 GPU")

    bench.now = 5
    bench.finish(holder)

    assert cpu.t_run == gpu.t_run == 5


def test_partners_on_one_node_pass_over_nodes_that_hold_only_one_of_them():
    bench = Bench(cluster(machine(3), machine(2, 1), machine(8, 2)))

    assert ranks(*pair(bench, "same-node")) == [2, 2]
    assert ranks(*pair(bench, "same-node")) == [2, 2]
    waiting, _ = pair(bench, "same-node")
    assert "on one node, and none has room" in bench.why(waiting)["message"]


def test_a_member_that_fits_only_one_node_gets_it_wherever_it_stands_in_the_group():
    bench = Bench(copies(machine(4), 2))
    on_first = constraint.parse({"hostlist": ["node0"]})
    jobs = bench.job(CPU), bench.job(CPU, constraint=on_first)

    assert ranks(*bench.submit_all(*jobs, together="anywhere")) == [1, 0]


def test_a_group_has_a_reservation_and_so_does_not_starve():
    bench = Bench(machine(4, 1))
    bench.submit("slot>core", 100)
    cpu, gpu = pair(bench, duration=50)
    assert bench.why(gpu)["estimated_start"] == 100

    for moment in range(0, 200, 10):
        bench.run_until(moment)
        bench.submit("slot>core", 30)

    assert cpu.t_run == gpu.t_run == 100


def test_a_group_waits_for_a_member_that_is_held_or_dependent():
    bench = Bench(machine(8, 1))
    first = bench.submit("slot>core")
    cpu, gpu = pair(bench, after=[("afterok", first)])
    assert bench.why(cpu)["message"] == f"it starts with {name(gpu)}, which waits for a dependency"

    bench.change(cpu, urgency=0)
    bench.finish(first)
    assert bench.why(gpu)["message"] == f"it starts with {name(cpu)}, which is held"
    bench.change(cpu, urgency=16)

    assert bench.running == [cpu, gpu]


def test_a_member_that_will_never_start_takes_the_others_with_it():
    bench = Bench(machine(8, 1))
    first = bench.submit(GPU)
    canceled, dependent = pair(bench), pair(bench, after=[("afterok", first)])

    bench.cancel(canceled[1])
    bench.finish(first, status=256)

    assert [job.result for job in canceled] == ["CANCELED", "CANCELED"]
    assert [job.reason["code"] for job in dependent] == ["group", "dependency"]
    assert not bench.core.active


def test_a_failed_launch_stops_the_partner_but_a_later_failure_does_not():
    bench = Bench(machine(8, 2))
    early = [bench.job(text, submission_id=1, together="anywhere") for text in (CPU, GPU)]
    for event in JobsSubmitted(early), ClockTicked(0):
        bench.handle(event)
    late = pair(bench)

    bench.tell(PartFailed(open_parts(early[1])[0], 0, "exec", "no such program"))
    bench.fail(late[1], "oom")

    assert (early[0].reason["code"], late[0].state) == ("group", "RUN")


def test_a_group_that_can_never_fit_says_so():
    bench = Bench(copies(machine(3, 1), 2))
    requests = [request(CPU), request(GPU)]

    assert bench.explainer.why_never(joint_request(requests, "anywhere")) is None
    assert bench.explainer.why_never(joint_request(requests, "same-node"))["message"] == (
        "its 2 jobs need 4 cores and 1 GPU at once, and no one node has room for them all; "
        "node0 has 3 cores"
    )
