"""The routes behind the page: who may read them, and that their replies stay small."""

import pytest

from tests.callers import ADA, bearer
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import gpu
from tests.scheduler.fleet.rig import REHEARSE, fleet_in
from tests.scheduler.node.gpu.node import running
from tests.shapes import SLEEP, shell

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with fleet_in(tmp_path_factory.mktemp("fleet"), "--head", "--node-timeout", "3s") as fleet:
        fleet.join(["worker"], *REHEARSE)
        yield fleet


@pytest.fixture
def daemon(fleet):
    return fleet.daemon


def test_only_the_pages_files_need_no_token(daemon):
    def status(path, **headers):
        return daemon.http.get(path, headers={"Authorization": "", **headers}).status_code

    page = daemon.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert [status(path) for path in ("/", "/docs", "/web/app.js")] == [200] * 3
    assert status("/", **{"If-None-Match": page.headers["etag"]}) == 304
    assert status("/web/..%2Fclient.py") == status("/web/%2E%2E/v1/jobs") == 404
    for path in "map", "nodes", "timeline?seconds=60", "jobs/f1/ties", "jobs/f1/tail":
        assert status(f"/ui/{path}") == 401


def test_the_tail_skips_to_the_end_of_long_output_and_is_its_owners(daemon):
    job = daemon.wait(daemon.submit(shell("seq 100000")))["id"]
    whole, path = daemon.stdout(job), f"/ui/jobs/{job}/tail?stream=stdout"

    tail = daemon.http.get(path)

    assert len(tail.text) == 64 << 10 and tail.text == whole[int(tail.headers["x-offset"]) :]
    assert daemon.http.get(f"{path}&after={len(whole) - 7}").text == "100000\n"
    assert daemon.http.get(path, headers=bearer(daemon, ADA)).status_code == 403


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("command: [a]\ncores: 0", 2),
        ('\ufeff{\r\n"command": ["a"],\r\n"gpus": "two"}', 3),
        ("command: [", None),
        ("[" * 5000, None),
        ("", None),
    ],
    ids=["yaml", "json with a BOM and CRLF", "unfinished", "deep", "empty"],
)
def test_a_drafts_fault_has_its_line_if_one_can_be_told(daemon, text, line):
    draft = daemon.http.post("/ui/draft", content=text.encode()).json()

    assert draft["jobspec"] is None
    assert [fault["line"] for fault in draft["errors"]] == [line]


def test_the_timeline_merges_many_runs_and_loses_none(daemon):
    bulk = {"jobspec": {"command": ["true"], "name": "sweep", "cores": 2}, "copies": 160}
    ids = daemon.http.post("/v1/jobs/bulk", json=bulk).json()["ids"]
    daemon.http.post("/v1/jobs/wait", json={"ids": ids, "timeout": 50})

    bars = daemon.get("/ui/timeline", seconds=86400).json()["bars"]

    sweep = [bar for bar in bars if bar["name"] == "sweep"]
    assert len(sweep) < 5
    assert [sum(bar[key] for bar in sweep) for key in ("runs", "cores")] == [160, 320]


def test_the_map_has_load_heads_and_down_nodes_and_sends_its_layout_once(fleet, daemon):
    job = daemon.submit({"command": SLEEP, "cores": 6, "gpus": 2})["id"]
    first = daemon.get("/ui/map").json()
    layout = first["layout"]
    assert [layout["kinds"][kind][:3] for kind in layout["kind"]] == [[0, 0, 0], [40, 4, 0]]
    assert (first["held"], first["jobs"], first["trouble"]) == ([[1, 6, 2, 0, 0]], [job], {})
    daemon.wait(daemon.cancel(job))

    fleet.agents[0].stop()

    def troubled():
        later = daemon.get("/ui/map", known=layout["digest"]).json()
        return later["trouble"] and later

    later = eventually(troubled)
    assert (later["layout"], later["held"], later["trouble"]["1"][0]) == (None, [], "down")


def test_a_failed_gpu_is_trouble_and_not_load(tmp_path):
    with running(tmp_path, [gpu(0), gpu(1), gpu(2)]) as node:
        node.hold(gpus=1)
        node.driver.xid(2, 48)
        node.await_states("allocated", "free", "drained")

        shown = node.get("/ui/map").json()

    assert shown["held"] == [[0, 1, 1, 0, 0]]
    assert shown["trouble"] == {"0": ["degraded", "GPU 2: Xid 48 (a double-bit memory error)"]}
