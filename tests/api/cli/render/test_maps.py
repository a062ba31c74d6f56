import json
import re

import pytest

from skerry.api.cli.render import resource_page
from skerry.api.cli.render.screen import Screen
from skerry.api.text import width_of
from skerry.scheduler.graph.source import ClusterSource
from skerry.scheduler.service.listing import survey
from tests import needs
from tests.api.rig import MIG_CLUSTER, hold, terminal
from tests.daemon import GPU_NODE, SKERRY

SERVE_OPTIONS = [MIG_CLUSTER]

COLOURS = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture(autouse=True)
def plain_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("COLUMNS", "80")


def drawn(node, width=80):
    return list(resource_page.node_map(node, resource_page.Marks(), Screen(width)))


def test_each_core_share_and_slice_has_the_mark_of_its_job(daemon, skerry):
    daemon.http.post("/v1/nodes/node1/drain", json={"reason": "a bad fan"})
    ids = [
        hold(daemon, "serve", cores=3, gpu_memory="40GB"),
        hold(daemon, "probe", cores=2, gpu_memory="10GB"),
        hold(daemon, "train", cores=4, mig="2g.20gb"),
    ]
    user = daemon.job(ids[0])["user"]

    _, first, second, key = skerry("resources", "--no-details").stdout.split("\n\n")

    assert first.splitlines() == [
        "node0  7 of 16 cores, 0 of 1 GPU, 3 of 4 slices free",
        "|- socket 0  NUMA 0  128 GB  CPUs 0-7",
        "|  |- cores 0-7    AAAB B...",
        "|  `- GPU 0        [AAAAB...]  NVIDIA H100 80GB HBM3  79.6 GB  0000:10:00.0",
        "|     `- shares       A 40 GB  B 10 GB  . 29.6 GB left",
        "`- socket 1  NUMA 1  128 GB  CPUs 8-15",
        "   |- cores 8-15   CCCC ....",
        "   `- GPU 1        [  MIG   ]  NVIDIA H100 80GB HBM3  79.6 GB  0000:90:00.0",
        "      `- slices       [. 3g.40gb] [C 2g.20gb] [. 1g.10gb] [. 1g.10gb]",
    ]
    assert "drained: a bad fan" in second and "!!!! !!!!" in second
    assert key.splitlines() == [
        f"A  {ids[0]}  serve ({user})",
        f"B  {ids[1]}  probe ({user})",
        f"C  {ids[2]}  train ({user})",
        ". free   ! out of service",
    ]


def test_a_caller_without_a_token_learns_nothing_of_jobs(daemon, skerry):
    job = hold(daemon, "confidential", cores=3, gpus=1)

    outcome = skerry("--url", daemon.url, "resources")

    assert "???? ????" in outcome.stdout and "[########]" in outcome.stdout
    assert job not in outcome.stdout and "confidential" not in outcome.stdout
    assert "needs the header" in skerry("--url", daemon.url, "resources", "node0").stderr


def test_named_nodes_are_drawn_alone(daemon, skerry):
    job = hold(daemon, "wide", nodes=2, tasks=2)

    text = skerry("resources", "node1").stdout

    assert text.startswith("Rehearsal") and job in text and "node0" not in text
    nodes = json.loads(skerry("resources", "node[0-1]", "--json").stdout)["nodes"]
    assert [[holder["id"] for holder in node["holders"]] for node in nodes] == [[job], [job]]
    assert "there is no node 'node2'" in skerry("resources", "node2").stderr


def test_a_terminal_gets_colour_and_lines_that_fit(daemon):
    hold(daemon, "学習" * 30, cores=16)
    daemon.http.post("/v1/nodes/node1/drain", json={"reason": "a\x1b[2J fan " * 12})

    def shown(*variables):
        with terminal(["env", *variables, *SKERRY, "resources"], daemon.env, columns=48) as screen:
            return screen.until()

    coloured, plain, ascii_only = shown(), shown("NO_COLOR=1"), shown("NO_COLOR=1", "LANG=C")

    assert coloured != plain == COLOURS.sub("", coloured)
    assert "\x1b" not in plain and "├─" in plain and "学習" in plain
    assert ascii_only.isascii() and "|- " in ascii_only
    assert max(map(width_of, (plain + ascii_only).splitlines())) <= 48


@pytest.mark.parametrize("path", needs.each_shared("topologies/*.xml"))
def test_every_recorded_machine_is_drawn_whole_and_fits(path):
    (node,) = survey(ClusterSource(path))["nodes"]
    lines = drawn(node, width=1000)

    cores = [line.split("core")[1] for line in lines if re.search(r"- (\d+ )?cores", line)]
    assert "".join(cores).count(".") == node["cores"]["total"]
    assert sum("[........]" in line for line in lines) == len(node["gpus"])
    assert all(each["why"] in "".join(lines) for each in node["excluded"])
    assert max(map(len, drawn(node, width=40))) <= 40


@pytest.mark.parametrize(
    ("name", "links"),
    [
        ("dgx2_16v100_nvswitch.v3.xml", "150 GB/s between GPUs 0-15 all to all"),
        ("power8_4p100_nvlink.v3.xml", "40 GB/s between GPUs 0=1, 2=3"),
    ],
)
def test_links_are_one_line(name, links):
    (node,) = survey(ClusterSource(needs.shared(f"topologies/{name}")))["nodes"]
    assert f"`- links        {links}" in drawn(node)


def test_a_heat_map_of_thousands_hides_no_trouble_and_no_lone_job():
    (idle,) = survey(ClusterSource(GPU_NODE))["nodes"]
    nodes = [idle | {"name": f"node{rank}"} for rank in range(4608)]
    for node in nodes[:8]:
        node["cores"] = {"total": 40, "free": 0}
    nodes[9]["cores"] = {"total": 40, "free": 39}
    nodes[12]["gpus"] = [idle["gpus"][0] | {"state": "drained", "reason": "Xid 79"}]
    nodes[17] |= {"state": "drained", "reason": "a bad fan"}
    nodes[4607] |= {"state": "down", "reason": "silent"}

    *rows, key = resource_page.heat_map(nodes, Screen(80))

    assert len(rows) == 18 and max(map(len, rows)) <= 80
    assert rows[0].startswith("node0     ##1!D...")
    assert rows[-1].startswith("node4352") and rows[-1].endswith("...X")
    assert key.startswith("4 nodes a cell")
    assert list(resource_page.trouble_lines(nodes, Screen(80)))[:3] == [
        "down      node4607: silent",
        "drained   node17: a bad fan",
        "drained   node12: GPU 0: Xid 79",
    ]


def test_discover_draws_one_of_many_nodes_that_are_alike(skerry):
    text = skerry("discover", "--topology", GPU_NODE, "--nodes", 40, "--no-details").stdout

    assert text.count("socket 0") == 1
    assert "wired like node[1-39]" in text and "A node a cell" in text
