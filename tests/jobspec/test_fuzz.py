"""No input raises anything but our own errors, and whatever is accepted can be stored."""

import copy
import json
import random

import orjson
import pytest
from jsonschema import Draft202012Validator

from skerry.jobspec import (
    JobspecError,
    SkerryError,
    count,
    duration,
    hostlist,
    idset,
    jobid,
    load,
    parse,
    requires,
    rset,
    schema,
    size,
    taskmap,
)
from skerry.jobspec.document import walk
from tests import needs
from tests.jobspec.documents import jobspec, slot, task, vertex

OPTIONS = {
    "input": {"stdin": {"type": "file", "path": "in"}},
    "output": {
        "stdout": {"type": "file", "path": "{{id}}", "label": 1, "buffer": {"type": "none"}},
        "limit": "1M",
    },
    "cpu-affinity": "map:0;1",
    "per-resource": {"type": "core", "count": 2},
    "rlimit": {"core": 0},
    "exit-timeout": "1s",
    "signal": {"signum": 10, "timeleft": 5},
    "taskmap": {"scheme": "manual", "value": "[[0,1,1,1]]"},
}
FULL = jobspec(
    [
        vertex(
            "node",
            {"min": 2, "max": 8, "operator": "*", "operand": 2},
            slot("1,3", vertex("core", "2+"), vertex("memory", 4, unit="GB")),
        )
    ],
    [
        task(count={"per_resource": {"type": "core", "count": 1}}),
        task(attributes={"environment": {"A": None}}, distribution="block"),
    ],
    cwd="/",
    job={"name": "a"},
    environment={"A": "1"},
    gpu={"model": "A100", "min_memory": "1GB"},
    constraints={"or": [{"hostlist": ["n[1-2]"]}, {"not": [{"ranks": ["0"]}]}]},
    dependencies=[{"scheme": "begin-time", "value": 5}],
    files={"a": {"mode": 33188, "encoding": "base64", "data": "aGk=", "size": 2, "mtime": 1}},
    shell={"options": OPTIONS},
)
SHORT = {"command": ["a"], "nodes": 1, "tasks": 2, "cores": 1, "gpus": 1, "memory": "1G"} | {
    "gpu_memory": "1G",
    "duration": "1m",
    "exclusive": True,
    "environment": {"A": "1"},
    "name": "a",
    "cwd": "/",
}
ODD_VALUES = [
    *(None, True, 0, 1, -1, 1.0, 0.5, 2**63 - 1, 2**64 - 1, 1e300, float("inf"), 41471, 16877),
    *("", "\0", "\ud800", "²", "inf", "1e999", "9" * 5000, "0", "0x", "map:0x1,", "^", "/", "slot"),
    *([], [[]], [""], [None], {}, {"": ""}, {"type": "file"}, {"min": 1}, slot(label="b")),
]
PIECES = [
    *"0123456789-,;:[]{}()+*^.&|!%?<>'\"\\#\n\t\0 fxé²ƒ",
    "- ",
    ": ",
    "&a ",
    "*a",
    "!!",
    "---",
]
PIECES += ["0x", "GB", "not ", "host:", "(vector,", "9" * 30, "<<: ", "\\u", "%YAML ", "\ufeff"]


def mutated(original, chance):
    document = copy.deepcopy(original)
    for _ in range(chance.choice([1, 1, 2])):
        paths = [path for path, _ in walk(document) if path]
        if not paths:
            break
        *parents, key = chance.choice(paths)
        container = document
        for parent in parents:
            container = container[parent]
        if chance.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return document


@pytest.mark.parametrize("original", [FULL, SHORT], ids=["jobspec", "short form"])
def test_a_damaged_document_is_refused_in_words_or_accepted_for_good(original):
    chance = random.Random(1)
    reference = Draft202012Validator(schema())
    accepted = 0
    for _ in range(800):
        try:
            spec = parse(mutated(original, chance))
        except JobspecError as error:
            assert "does not fit the schema" not in str(error), "the validators disagree"
            assert orjson.dumps([list(fault) for fault in error.faults])
            continue
        accepted += 1
        assert reference.is_valid(spec.document)
        assert load(orjson.dumps(spec.document)) == spec
        assert {spec.request, spec.shell}, "both must be hashable"
    assert accepted > 50


def test_damaged_r_is_refused_or_can_be_written_again():
    chance = random.Random(2)
    nodes = [rset.RNode(0, "a0", 3, 1, ("x",)), rset.RNode(1, "a1", 1)]
    original = rset.encode(nodes, nslots=2, starttime=1, expiration=2)
    for _ in range(1500):
        try:
            decoded = rset.decode(mutated(original, chance))
        except SkerryError:
            continue
        assert rset.decode(rset.encode(decoded.nodes)).nodes == decoded.nodes


def test_damaged_text_is_refused_or_accepted_for_good():
    chance = random.Random(3)
    originals = [json.dumps(SHORT), (needs.ROOT / "examples/jobspecs/ddcmd.yaml").read_text()]
    for _ in range(500):
        text = chance.choice(originals)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(PIECES) + text[at + chance.randint(0, 2) :]
        try:
            spec = load(text)
        except JobspecError:
            continue
        assert parse(spec.document) == spec


@pytest.mark.parametrize(
    "read",
    [
        count.parse,
        duration.parse,
        hostlist.decode,
        idset.decode,
        jobid.decode,
        requires.parse,
        size.parse,
        taskmap.parse,
    ],
    ids=lambda read: read.__module__,
)
def test_a_small_format_refuses_noise_in_words_safe_to_print(read):
    chance = random.Random(4)
    for _ in range(3000):
        try:
            read("".join(chance.choices(PIECES, k=chance.randint(0, 6))))
        except SkerryError as error:
            assert str(error).isprintable()
