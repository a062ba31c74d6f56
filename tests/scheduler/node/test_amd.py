"""AMD GPUs, on a recording of Tioga, where their index is not their PCI order."""

import re

from tests.daemon import eventually
from tests.needs import shared
from tests.shapes import shell

PRINT = "echo $ROCR_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $GPU_DEVICE_ORDINAL"
FILTERS = (
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)


def test_each_job_gets_its_own_amd_gpus_filtered_once(serve):
    topology = shared("topologies/tioga_8mi250x_gcd.v2.xml")
    pattern = r'pci_busid="([^"]+)"(?:(?!pci_busid).)*?name="rsmi(\d)"'
    index_at = dict(re.findall(pattern, topology.read_text(), re.DOTALL))
    daemon = serve("--topology", topology)
    inherited = dict.fromkeys(FILTERS, "7")

    script = f"{PRINT}; exec /bin/sleep 600"
    jobs = [daemon.submit(shell(script, gpus=n, environment=inherited)) for n in (1, 3, 4)]

    everyones = []
    for job, renumbered in zip(jobs, ("0", "0,1,2", "0,1,2,3"), strict=True):
        (place,) = job["placement"]
        own = [index_at[gpu["pci_bus_id"]] for gpu in place["gpus"]]
        seen = eventually(lambda job=job: daemon.stdout(job)).split()
        assert seen == [",".join(own), renumbered]
        everyones += own
    assert sorted(everyones) == list("01234567")
    assert daemon.run(shell(PRINT, environment=inherited)) == "-1 -1\n"
    assert daemon.submit(shell(PRINT, gpus=1))["reason"]["resource"] == "gpu"
