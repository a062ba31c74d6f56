from tests.scheduler.core.bench import Bench, granted
from tests.scheduler.match.build import GB, gpu, with_gpus


def test_an_instance_can_hand_out_all_of_its_share_of_unified_memory():
    bench = Bench(with_gpus(gpu(0, unified_memory=True, memory=64 * GB)))
    owner = bench.submit("slot>(core[2],memory[4GB],gpu-memory[30GB])", nested=True)
    job = bench.submit("slot>(core,memory[4GB],gpu-memory[30GB])", parent=owner.id)
    assert granted(bench, job).gpu_shares == ((0, 30 * GB),)
