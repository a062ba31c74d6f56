"""Which jobs a reason names as holding what is scarce."""

from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import gpu, with_gpus


def test_only_jobs_with_slices_are_blamed_for_the_lack_of_a_profile():
    bench = Bench(with_gpus(gpu(0, "1g.5gb")))
    bench.submit("slot>core")
    holder = bench.submit("slot>mig-1g.5gb")

    assert bench.why(bench.submit("slot>mig-1g.5gb"))["held_by"] == [name(holder)]


def test_where_slices_stand_in_for_gpus_they_are_counted_as_held_too():
    bench = Bench(with_gpus(gpu(0), gpu(1, "1g.5gb", "1g.5gb")), mig_as_gpu=True)
    for _ in range(3):
        bench.submit("slot>gpu")

    assert "has none free: 3 are held by" in bench.why(bench.submit("slot>gpu"))["message"]
