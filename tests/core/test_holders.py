"""Which jobs a reason names as holding what is scarce."""

from tests.core.bench import Bench, name
from tests.match.build import gpu, with_gpus


def test_only_jobs_with_slices_are_blamed_for_the_lack_of_a_profile():
    bench = Bench(with_gpus(gpu(0, "1g.5gb")))
    bench.submit("slot>core")
    holder = bench.submit("slot>mig-1g.5gb")

    assert bench.why(bench.submit("slot>mig-1g.5gb"))["held_by"] == [name(holder)]
