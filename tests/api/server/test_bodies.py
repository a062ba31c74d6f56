"""A list of jobspecs is read an item at a time, and gives what it would if it were read whole."""

import json
import random

import pytest

from skerry.api.server import bodies
from skerry.jobspec import JobspecError, build, document, limits
from skerry.scheduler.service import limits as service_limits

LISTED = [{"command": ["a", '"],', "é"]}, build(["b"], name="\\"), {"command": ["c"], "cores": 2}]
DAMAGE = [*',"\\[]{}: \n\0', "", "[]", '"cores":1,', '"\\u0063c":[],', "\ufeff", "1e999", "\\ud800"]


def read_whole(text):
    return bodies.read_bulk(json.dumps(document.read(text)).encode())


def outcome(read, text):
    try:
        return read(text)
    except JobspecError:
        return None


def test_a_damaged_body_is_taken_or_refused_as_a_whole_document_would_be(rounds=600):
    chance = random.Random(1)
    for _ in range(rounds):
        text = json.dumps({"cc": [1, 2, 3], "jobspecs": LISTED}, indent=chance.choice([None, 1]))
        at = chance.randrange(len(text) + 1)
        data = (text[:at] + chance.choice(DAMAGE) + text[at + chance.randrange(2) :]).encode()
        assert outcome(bodies.read_bulk, data) == outcome(read_whole, data), data


@pytest.mark.parametrize(
    ("text", "pointer", "words"),
    [
        ('{"jobspecs":[],"\\u006aobspecs":[{"command":["a"]}]}', "/jobspecs", "twice"),
        ('{"jobspecs":[{"command":["a"]},{"cwd":"/","cwd":"/"}]}', "/jobspecs/1/cwd", "twice"),
        ('{"jobspecs":[{"command":["a"]}],"cc":{"a":1,"a":1}}', "/cc/a", "twice"),
        ('{"jobspecs":[{"command":["a"]}],"cpoies":1}', "/cpoies", "'copies'"),
        ('{"jobspecs":{}}', "/jobspecs", "list"),
        ('{"jobspecs":[\n{"command":["é"]}]}', "", "UTF-8 text (line 2)"),
        ('{"jobspecs":[\n{"command":["a"]}', "", "line 2"),
        ('{"jobspecs":[' + "[" * 70 + "]" * 70 + "]}", "/jobspecs/0", "limit of 64"),
        ('{"jobspecs":[' + "[" * 99_999 + "]" * 99_999 + "]}", "", "limit of 64"),
    ],
    ids=range(9),
)
def test_a_fault_is_located(text, pointer, words):
    with pytest.raises(JobspecError) as refusal:
        bodies.read_bulk(text.encode("latin-1"))
    (fault,) = refusal.value.faults
    assert fault.pointer == pointer and words in fault.message


def test_the_values_of_all_listed_jobspecs_count_together():
    jobspec = {"command": ["a"] * (limits.DOCUMENT_VALUES // 25)}
    with pytest.raises(JobspecError, match="limit of 2000000 values"):
        bodies.read_bulk(json.dumps({"jobspecs": [jobspec] * 25}).encode())


@pytest.mark.parametrize(
    ("listed", "pointer", "words"),
    [
        ([LISTED[0]] * 6, "/jobspecs", "at most 5 items"),
        ([LISTED[0], LISTED[0], 0, 0, 0, 0, 0], "/jobspecs/2", "mapping"),
        ({"a": 1, "b": 2}, "/jobspecs", "list"),
    ],
)
def test_a_long_list_is_counted_before_it_is_split(listed, pointer, words, monkeypatch):
    monkeypatch.setattr(bodies, "_SPLIT_AT_ONCE", 0)
    monkeypatch.setattr(service_limits, "BULK_JOBS", 5)
    assert len(bodies.read_bulk(json.dumps({"jobspecs": LISTED[:1] * 5}).encode()).jobspecs) == 5

    with pytest.raises(JobspecError) as refusal:
        bodies.read_bulk(json.dumps({"jobspecs": listed}).encode())
    (fault,) = refusal.value.faults
    assert fault.pointer == pointer and words in fault.message


@pytest.mark.parametrize(
    ("read", "shape"),
    [
        (bodies.read_reaped, '{"ids":%s}'),
        (bodies.read_bulk, "%s"),
        (bodies.read_bulk, '{"jobspec":{},"cc":%s}'),
        (bodies.read_bulk, '{"jobspecs":[{}],"cc":%s}'),
        (bodies.read_bulk, '{"jobspecs":{"a":%s}}'),
    ],
)
def test_a_body_with_more_values_than_any_can_use_is_refused_unread(read, shape, monkeypatch):
    monkeypatch.setattr(document, "_written", None)
    with pytest.raises(JobspecError, match="limit of 250000 values"):
        read((shape % ([0] * service_limits.BODY_VALUES)).encode())
