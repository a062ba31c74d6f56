"""Whatever a document holds, `stencil` gives what the parser gives."""

import copy
import json
import random
from functools import cache, reduce
from operator import getitem

import pytest

from skerry.jobspec import JobspecError, build, parser, stencil, validator
from skerry.jobspec.document import walk
from tests.jobspec.documents import jobspec, slot, task, vertex


def streams(stdin, stdout, stderr=None):
    output = {"stdout": {"type": "file", "path": stdout, "label": True}}
    output |= {"stderr": {"path": stderr}} if stderr else {}
    return {"options": {"input": {"stdin": {"path": stdin}}, "output": output}}


OWN = {
    "cwd": "/a",
    "job": {"name": "a"},
    "environment": {"A": "1"},
    "dependencies": [{"scheme": "afterok", "value": "#0"}],
}
MEMORY = vertex("memory", 4, unit="MB")
BY_MEMORY = {"per_resource": {"type": "memory", "count": 2}}
ORIGINALS = {
    "built": build(["a", "b"], memory="3GB", name="a", cwd="/", environment={"A": "1"}),
    "full": jobspec([vertex("node", 2, slot(2, vertex("core"), MEMORY))], **OWN),
    "login": jobspec(**OWN, **{"login-environment": True}),
    "tasks": jobspec(tasks=[task(), task(attributes={"environment": {"A": "1"}})], **OWN),
    "by memory": jobspec([slot(1, vertex("core"), MEMORY)], [task(count=BY_MEMORY)]),
    "in memory": jobspec([vertex("memory", 2, slot())]),
    "signal": jobspec(shell={"options": {"signal": {"timeleft": 30}}}, **OWN),
    "streams": jobspec(shell=streams("stdout", "stderr", "{{id}}")),
    "one stream": jobspec(shell=streams("a", "b")),
    "user": jobspec() | {"attributes": {"system": {"duration": 1}, "user": {"a": [1]}}},
    "nested": jobspec(nested=True, bank="b", **OWN),
    "short": {"command": ["a"], "memory": "1G", "duration": "1m", "name": "a", "cwd": "/"}
    | {"environment": {"A": "1"}, "dependencies": ["afterok:#0"]},
    "short nodes": {"command": ["a"], "nodes": 2, "memory": "5kB", "duration": 5, "nested": True},
}
KEYS = ["name", "cwd", "duration", "environment", "job", "dependencies", "memory", "unlimited"]
KEYS += ["SKERRY_TOKEN", "SKERRY_NOT_UTF8", "A=B", "", "\0", "with", "resources", "scheme", "nmae"]
KEYS += ["path", "type", "stderr", "user"]
VALUES = [
    *(None, True, 0, 1, -1, 0.0, -0.0, 1.0, 0.5, 20, 2**20, 2**50, 2**50 + 1, 3153600001, 1e300),
    *("", "a", "é\n", "\0", "\\u0000", "x" * 256, "/", "/x" * 3000, "/" + "x" * 256, "x" * 131072),
    *("inf", "0", "90s", "1:30", "101y", "1e10d", "0GB", "1.5GB", "1024KB", "2PB", "1-4", "memory"),
    *(
        "flux",
        "/bin/flux",
        "A=%00",
        "singleton",
        "afterok:f2",
        "afterok:",
        "begin-time:5",
        ":",
        "b:1",
    ),
    *("%j", "{id}", "{{id}}", "{{nope}}", "kvs", "path", ["path"], {"path": "c"}, {"path": ["{"]}),
    *([], [""], [None], ["a"], ["flux", "start", "a b"], ["singleton"], [{}], [MEMORY], {}),
    *({"A": None}, {"SKERRY_TOKEN": "s"}, {"name": ""}, {"min": 1}, MEMORY),
]


def outcome(read, text):
    try:
        found = read(text)
    except JobspecError as error:
        return error.faults
    return repr(found)  # which also tells 1 from 1.0


def mutated(original, chance):
    document = copy.deepcopy(original)
    for _ in range(chance.choice([1, 1, 2])):
        containers = [each for _, each in walk(document) if each and isinstance(each, dict | list)]
        container = chance.choice(containers)
        key = chance.choice(
            list(container if isinstance(container, dict) else range(len(container)))
        )
        if (roll := chance.random()) < 0.15:
            del container[key]
            continue
        if roll < 0.35 and isinstance(container, dict):
            key = chance.choice(KEYS)
        container[key] = copy.deepcopy(chance.choice(VALUES))
    return document


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_damaged_document_gets_the_parsers_answer(name, monkeypatch, rounds=400):
    # Wording a refusal takes most of the time, and depends on the document alone.
    faults_of = cache(lambda text, refuse=validator.refusal: refuse(json.loads(text)).faults)
    monkeypatch.setattr(
        validator, "refusal", lambda data: JobspecError(faults_of(json.dumps(data)))
    )
    chance = random.Random(name)
    for _ in range(rounds):
        text = json.dumps(mutated(ORIGINALS[name], chance)).encode()
        assert outcome(stencil.load, text) == outcome(parser.load, text), text[:2000]


@pytest.mark.parametrize(
    "text", ["1", '"resources"', '["resources"]', "null", "{}", "command: [a]"]
)
def test_what_has_not_the_outline_of_a_jobspec_gets_the_parsers_answer(text):
    assert outcome(stencil.load, text.encode()) == outcome(parser.load, text.encode())


@pytest.mark.parametrize("name", ORIGINALS)
def test_no_place_in_a_document_may_be_nested_too_deeply(name):
    deep = json.loads("[" * 70 + "]" * 70)
    for path, container in walk(ORIGINALS[name]):
        keys = [*container, "more"] if isinstance(container, dict) else []
        for key in range(len(container)) if isinstance(container, list) else keys:
            document = copy.deepcopy(ORIGINALS[name])
            reduce(getitem, path, document)[key] = deep
            with pytest.raises(JobspecError, match="limit of 64"):
                stencil.load(json.dumps(document).encode())


def test_a_tasks_secret_is_not_stored():
    document = jobspec(tasks=[task(attributes={"environment": {"SKERRY_TOKEN": "s"}})])
    assert b"SKERRY_TOKEN" not in stencil.load(json.dumps(document).encode()).json


@pytest.mark.parametrize("form", [dict, lambda **keys: build(**keys)], ids=["short", "full"])
def test_the_parser_reads_a_sweep_once(form, monkeypatch):
    def member(n):
        own = {"name": f"n{n}", "cwd": f"/{n}", "duration": n, "environment": {f"V{n}": "1"}}
        document = form(command=["a"] * n, memory=f"{n}MB", dependencies=[f"afterok:#{n}"], **own)
        if "attributes" in document:
            document["attributes"]["system"]["shell"] = streams(f"{n}.in", f"{n}.out", f"{n}.err")
            document["attributes"]["user"] = {"seed": n}
        return json.dumps(document).encode()

    expected = [parser.load(member(n)) for n in range(1, 50)]
    stencil.load(member(50))
    monkeypatch.delattr(parser, "validate")

    assert [stencil.load(member(n)) for n in range(1, 50)] == expected
