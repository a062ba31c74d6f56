"""The small formats, beyond the RFCs' own vectors."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.jobspec import (
    constraint,
    duration,
    hostlist,
    idset,
    jobid,
    requires,
    rset,
    size,
    taskmap,
    template,
)
from skerry.jobspec.errors import FormatError
from skerry.jobspec.rset import RNode

HOSTS = st.builds(
    "{}{:0{}}{}".format,
    st.sampled_from(["n", "gpu-", ""]),
    st.sampled_from([0, 1, 2, 8, 9, 10, 11, 99, 100]),
    st.integers(1, 3),
    st.sampled_from(["", "", "x"]),
)


@given(st.lists(st.integers(0, 200)))
def test_an_idset_is_the_same_as_text_list_and_mask(ids):
    text, mask = idset.encode(ids), idset.to_mask(ids)
    assert idset.encode_mask(mask) == text
    assert idset.decode_mask(text) == mask
    assert idset.decode(text) == idset.mask_ids(mask) == sorted(set(ids))


@given(st.lists(HOSTS, min_size=1), HOSTS)
def test_a_hostlist_holds_exactly_its_hosts_whatever_their_padding(hosts, other):
    text = hostlist.encode(hosts)
    assert hostlist.decode(text) == hosts
    wanted = constraint.parse({"hostlist": [text]})
    assert all(wanted.matches(0, host, ()) for host in hosts)
    assert wanted.matches(0, other, ()) == (other in hosts)


def test_numbered_hosts_are_written_as_ranges():
    hosts = [f"node{n}" for n in range(12)] + ["login", "g08", "g09", "g10", "g20"]
    assert hostlist.encode(hosts) == "node[0-11],login,g[08-10,20]"


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (idset.decode, "0-99999999999"),
        (idset.decode_mask, "99999999999"),
        (hostlist.decode, "n[0-99999999999]"),
        (hostlist.decode, ",".join(["n[0-99999]"] * 1000)),
        (taskmap.parse, "[[0,1000000,1000000,1000000]]"),
        (taskmap.parse, "0-99999999999"),
    ],
)
def test_a_short_text_cannot_expand_without_bound(read, text):
    with pytest.raises(FormatError, match="limit"):
        read(text)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (0.25, "250ms"),
        (4.24, "4.2s"),
        (59.99, "1m"),
        (150, "2m 30s"),
        (3599.9, "1h"),
        (5400, "1h 30m"),
        (273600, "3d 4h"),
        (math.inf, "unlimited"),
    ],
)
def test_a_duration_is_described_in_two_units_at_most(seconds, text):
    assert duration.describe(seconds) == text


def test_sizes_are_binary_however_the_unit_is_spelt():
    spellings = ("8GB", "8G", "8GiB", "8 gb", "8192MB", "8.0GB", ".0078125TB")
    assert {size.parse(text) for text in spellings} == {8 * size.unit_bytes(None)} == {8 << 30}
    assert [size.describe(n) for n in (0, 512 << 20, 81559 << 20)] == ["0 B", "512 MB", "79.6 GB"]


@pytest.mark.parametrize("text", ["8", "GB", "-1GB", "8 gigs", "1,5GB", ""])
def test_a_size_needs_a_number_and_a_unit(text):
    with pytest.raises(FormatError, match="size"):
        size.parse(text)


@given(st.integers(0, 2**64 - 1))
def test_a_job_id_survives_each_text_form(id):
    for write in (jobid.encode, jobid.to_hex, jobid.to_dothex, str):
        assert jobid.decode(f" {write(id)}\n") == id
    run = [*range(max(id - 3400, 0), id + 1, 425), id, 0]
    assert jobid.encode_all(run) == list(map(jobid.encode, run))


@pytest.mark.parametrize("text", ["", "f", "f0", "-1", "1_0", "٣", str(2**64), "fzzzzzzzzzzz"])
def test_other_text_is_not_a_job_id(text):
    with pytest.raises(FormatError, match="not a job id"):
        jobid.decode(text)


def test_job_ids_rise_through_a_burst_and_a_clock_that_steps_back():
    ids = [0]
    for ms in [5] * 3000 + [2, -7, 9]:
        ids.append(jobid.next_id(ids[-1], ms))
    assert ids == sorted(set(ids))
    assert ids[-1] >> 24 == 9


def test_only_known_tags_are_expanded_and_only_once():
    text = "{{id}} {{name}} {{.State}} {{ name }}"
    values = {"id": "f2", "name": r"{{id}}\1"}
    assert template.expand(text, values) == r"f2 {{id}}\1 {{.State}} {{ name }}"
    assert template.tags(text) == {"id", "name", ".State", " name "}


def test_r_groups_nodes_with_equal_children():
    nodes = [
        RNode(5, "n5", 0xF00),
        RNode(0, "n0", 0xF, 0b10, ("ssd",)),
        RNode(2, "n2", 0xF, 0b10, ("ssd",)),
    ]
    written = rset.encode(nodes, nslots=3, starttime=10, expiration=70)
    assert written["execution"] == {
        "R_lite": [
            {"rank": "0,2", "children": {"core": "0-3", "gpu": "1"}},
            {"rank": "5", "children": {"core": "8-11"}},
        ],
        "nodelist": ["n[0,2,5]"],
        "properties": {"ssd": "0,2"},
        "nslots": 3,
        "starttime": 10,
        "expiration": 70,
    }
    assert rset.decode(written) == rset.RSet(tuple(sorted(nodes)), 3, 10, 70)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodelist": ["a,b"]}, "names 2 hosts, but R_lite has 1 ranks"),
        ({"R_lite": [{"rank": "0", "children": {"core": "0"}}] * 2}, "rank 0 is listed twice"),
        ({"R_lite": [{"rank": "0", "children": {}}]}, "children/core: expected a string"),
        ({"properties": {"ssd": "7"}}, "rank 7 is not in R_lite"),
        ({"properties": {"a|b": "0"}}, "not a property name"),
        ({"starttime": 9, "expiration": 3}, "before the start"),
    ],
)
def test_r_that_contradicts_itself_is_refused(change, message):
    written = rset.encode([RNode(0, "a", 1)])
    written["execution"] |= change
    with pytest.raises(FormatError, match=message):
        rset.decode(written)


def test_a_constraint_lists_each_host_that_it_names():
    data = {"or": [{"hostlist": ["n[1-2]"]}, {"not": [{"hostlist": ["n2,x"]}]}]}
    assert set(constraint.parse(data).hostnames()) == {"n1", "n2", "x"}


def has(*names):
    return {"properties": list(names)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b c && ^d", has("a", "b", "c", "^d")),
        ("a | b c", {"or": [has("a"), has("b", "c")]}),
        ("not (a or b)", {"not": [{"or": [has("a"), has("b")]}]}),
        ("-a rank:0-3", {"and": [{"not": [has("a")]}, {"ranks": ["0-3"]}]}),
        ("host:'n[1,3]'", {"hostlist": ["n[1,3]"]}),
        ("not-slow 'or' android", has("not-slow", "or", "android")),
    ],
)
def test_a_requires_expression_becomes_a_constraint(text, expected):
    assert requires.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found the end"),
        ("a and", "found the end"),
        ("(a", "not closed"),
        ("a)", "has no"),
        ("'a", "not closed"),
        ("-(a)", "expected a property"),
        ("hots:a", "did you mean 'hosts?'"),
        ("rank:3-1", "must ascend"),
        ("(" * 5000, "limit"),
    ],
)
def test_a_bad_requires_expression_says_what_is_wrong(text, message):
    with pytest.raises(FormatError, match=message):
        requires.parse(text)
