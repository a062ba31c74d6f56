"""The examples and test vectors of Flux's RFCs."""

import json

import pytest

from skerry.jobspec import constraint, count, duration, hostlist, idset, jobid, rset, taskmap
from skerry.jobspec.errors import FormatError, JobspecError
from tests import needs


def vectors(name):
    return json.loads(needs.shared(f"vectors/{name}.json").read_text())


def test_idsets_decode_and_encode():
    for case in vectors("idset")["valid"]:
        mask = idset.decode_mask(case["input"])
        assert idset.decode(case["input"]) == idset.mask_ids(mask) == case["ids"]
        assert idset.encode(case["ids"]) == idset.encode_mask(mask) == case["encoded"]


def test_hostlists_keep_their_order_and_repeats():
    for case in vectors("hostlist")["valid"]:
        assert hostlist.decode(case["input"]) == case["hosts"]
        assert hostlist.decode(hostlist.encode(case["hosts"])) == case["hosts"]


def test_durations_become_seconds():
    for case in vectors("fsd")["valid"]:
        assert duration.parse(case["input"]) == pytest.approx(float(case["seconds"]))


def test_counts_allow_exactly_what_they_list():
    for case in vectors("count")["valid"]:
        parsed = count.parse(case["input"])
        assert [n for n in range(1, 151) if parsed.largest(n) == n] == case["allowed"]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("idset", idset.decode),
        ("idset", idset.decode_mask),
        ("hostlist", hostlist.decode),
        ("fsd", duration.parse),
        ("count", count.parse),
    ],
)
def test_malformed_text_is_refused(name, read):
    for case in vectors(name)["invalid"]:
        with pytest.raises(FormatError):
            read(case["input"])


def test_every_form_of_a_job_id_names_the_same_job():
    for case in vectors("jobid")["valid"]:
        id = int(case["dec"])
        plain = "f" + case["f58"][1:]
        forms = [plain, *(case[form] for form in ("dec", "f58", "hex", "dothex"))]
        assert {jobid.decode(form) for form in forms} == {id}
        assert jobid.encode(id) == plain
        assert (jobid.to_hex(id), jobid.to_dothex(id)) == (case["hex"], case["dothex"])


def test_constraints_choose_the_expected_nodes():
    cases = vectors("constraints")
    for case in cases["valid"]:
        test = constraint.parse(case["constraint"])
        assert [node["rank"] for node in cases["nodes"] if test.matches(**node)] == case["ranks"]


def test_malformed_constraints_are_refused():
    for case in vectors("constraints")["invalid"]:
        with pytest.raises(JobspecError):
            constraint.parse(case["constraint"])


def test_task_maps_agree_in_all_their_forms():
    for case in vectors("taskmap")["valid"]:
        by_node = case["tasks_by_node"]
        node_of = {rank: node for node, ranks in enumerate(by_node) for rank in ranks}
        task_nodes = [node_of[rank] for rank in sorted(node_of)]
        assert taskmap.encode(task_nodes) == case["taskmap"]
        assert taskmap.to_pmi(task_nodes) == case["pmi_process_mapping"]
        raw = ";".join(map(idset.encode, by_node))
        for text in (json.dumps(case["taskmap"]), case["pmi_process_mapping"], raw):
            assert taskmap.parse(text) == task_nodes


@pytest.mark.parametrize("path", needs.each_shared("flux-cli/outputs/*.R.json"))
def test_r_from_flux_is_written_back_unchanged(path):
    written = json.loads(path.read_text())
    r = rset.decode(written)
    assert rset.encode(r.nodes, starttime=r.starttime, expiration=r.expiration) == written
