"""Replaying what a real daemon has run."""

import codecs
import json
import shutil

import pytest

from skerry.scheduler.simulation import files
from tests.daemon import EXAMPLES, GPU_NODE
from tests.scheduler.store.databases import FORMATS, HERE
from tests.shapes import SLEEP

MIG_NODE = EXAMPLES / "topologies" / "mig-node.json"


def test_a_history_is_the_same_from_the_daemon_its_listing_and_its_state(
    serve, skerry, simulate, tmp_path, monkeypatch
):
    daemon = serve("--topology", GPU_NODE, "--exec", "none")
    monkeypatch.setenv("XDG_RUNTIME_DIR", daemon.env["XDG_RUNTIME_DIR"])
    three_gpus = {"command": SLEEP, "cores": 2, "gpus": 3, "duration": 0.2}
    ids = daemon.http.post("/v1/jobs/bulk", json={"jobspec": three_gpus, "copies": 2}).json()["ids"]
    daemon.wait(ids[1])
    daemon.cancel(daemon.submit(three_gpus, urgency=0))
    daemon.submit({"command": SLEEP, "duration": "1h"})
    listing = skerry("jobs", "--json").stdout.replace("\n", "\r\n")
    (tmp_path / "jobs.json").write_bytes(codecs.BOM_UTF8 + listing.encode())

    asked = simulate()
    assert asked["cluster"] == {"source": "the daemon", "nodes": 1, "cores": 40, "gpus": 4}
    skipped = {one["why"] for one in asked["trace"]["skipped"]}
    assert skipped == {"has not ended", "ended before it started"}
    first, second = asked["results"][0]["schedule"]
    assert [(job["id"], job["cores"], job["gpus"]) for job in (first, second)] == [
        (id, 2, 3) for id in ids
    ]
    assert second["start"] == first["end"] == pytest.approx(0.2, abs=0.01)
    assert simulate("--topology", GPU_NODE, "--nodes", 2)["results"][0]["wait"]["max"] == 0

    assert simulate("jobs.json", "--topology", GPU_NODE)["results"] == asked["results"]
    assert "a daemon is using it" in skerry("simulate", daemon.state).stderr
    for kill in True, False:
        daemon.stop(kill)
        before = (daemon.state / "skerry.db").read_bytes()
        assert simulate(daemon.state, "--topology", GPU_NODE)["results"] == asked["results"]
        assert (daemon.state / "skerry.db").read_bytes() == before
        assert "no trace is named, so the daemon was asked" in skerry("simulate").stderr
        assert len(daemon.start().jobs()) == 4


def test_slices_and_shares_count_as_their_part_of_a_gpu(
    serve, skerry, simulate, tmp_path, monkeypatch
):
    daemon = serve("--topology", MIG_NODE, "--exec", "none")
    monkeypatch.setenv("XDG_RUNTIME_DIR", daemon.env["XDG_RUNTIME_DIR"])
    for wish in {"mig": "3g.40gb"}, {"gpu_memory": "20GB"}:
        daemon.wait(daemon.submit({"command": SLEEP, "duration": 0.05, **wish}))
    (tmp_path / "jobs.json").write_text(skerry("jobs", "--json").stdout)

    for study in simulate("--svg", "out.svg"), simulate("jobs.json", "--topology", MIG_NODE):
        held = [job["gpus"] for job in study["results"][0]["schedule"]]
        assert held == pytest.approx([0.5, 0.25], abs=0.01)


@pytest.mark.parametrize("version", FORMATS)
def test_a_state_directory_of_any_format_gives_the_jobs_of_its_top_instance(version, tmp_path):
    shutil.copy(HERE / f"format-{version}.db", tmp_path / "skerry.db")
    stored = json.loads((HERE / f"format-{version}.json").read_text())["jobs"]

    trace = files.read_state_dir(tmp_path, None)

    at_the_top = {job["id"] for job in stored if not job.get("instance")}
    assert version == 1 or len(at_the_top) < len(stored)
    assert {job.id for job in (*trace.jobs, *trace.skipped)} == at_the_top
