"""The daemon's GPU options, and a machine's driver, reach the matcher."""

import json

from skerry.scheduler.discovery.recording import describe
from tests.daemon import eventually
from tests.scheduler.match.build import gpu, with_gpus

MACHINE = with_gpus(gpu(0, exclusive_process=True), gpu(1, "1g.5gb", "1g.5gb"), driver="535.54.03")
SHARE = {"command": ["true"], "gpu_memory": "10GB"}
GPU = {"command": ["true"], "gpus": 1}
TWO_SLICES = {
    "version": 999,
    "resources": [
        {"type": "slot", "count": 1, "label": "task", "with": [{"type": "mig", "count": 2}]}
    ],
    "tasks": [{"command": ["true"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {},
}


def rehearse(serve, tmp_path, *options):
    topology = tmp_path / "machine.json"
    topology.write_text(json.dumps({"nodes": [{"name": "box", **describe(MACHINE)}]}))
    return serve("--topology", topology, "--exec", "none", *options)


def test_what_the_driver_would_not_run_is_refused_with_the_cause(serve, tmp_path):
    daemon = rehearse(serve, tmp_path)
    share, slices = (daemon.http.post("/v1/jobs", json=job) for job in (SHARE, TWO_SLICES))
    assert (share.status_code, slices.status_code) == (422, 422)
    assert "exclusive-process" in share.json()["reason"]["message"]
    assert "before driver R570" in slices.json()["reason"]["message"]


def test_mps_opens_an_exclusive_gpu_to_shares_and_mig_as_gpu_the_slices(serve, tmp_path):
    daemon = rehearse(serve, tmp_path, "--mps", "--mig-as-gpu")
    jobs = [daemon.submit(job | {"duration": 60}) for job in (SHARE, SHARE, GPU, GPU)]
    places = [eventually(lambda job=job: daemon.job(job)["placement"])[0] for job in jobs]
    assert [[each["id"] for each in place["gpus"]] for place in places] == [[0], [0], [], []]
    assert [place["mig"][0]["uuid"] for place in places[2:]] == ["MIG-1-0", "MIG-1-1"]
