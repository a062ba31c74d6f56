import base64
import copy
import json
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from skerry.jobspec import build, limits, load, parse, schema
from skerry.jobspec.count import Count
from skerry.jobspec.model import File, GpuFilter, Resource, Task
from tests.jobspec.documents import jobspec, only_fault, slot, task, vertex

SYSTEM = "/attributes/system"
REGULAR, DIRECTORY, LINK = 0o100644, 0o040755, 0o120777


def test_a_jobspec_is_read_into_its_parts():
    contents = vertex("core", "2-8:2"), vertex("gpu", 0), vertex("memory", 512, unit="MB")
    spec = parse(
        jobspec(
            [slot(3, *contents)],
            [task(command=["/bin/app", "x"], attributes={"environment": {"A": None}})],
            cwd="/work",
            environment={"A": "1", "B": None},
            gpu={"model": "A100", "min_memory": "40GB"},
            locality="required",
        )
    )
    core = Resource("core", Count(2, 8, "+", 2))
    memory = Resource("memory", Count(512, 512), unit="MB")
    assert spec.request.resources == (Resource("slot", Count(3, 3), (core, memory), "task"),)
    assert (spec.request.gpu, spec.request.locality_required) == (GpuFilter("A100", 40 << 30), True)
    assert spec.tasks == (Task(("/bin/app", "x"), "task", "per_slot", 1, None, {"A": None}),)
    assert (spec.name, spec.duration, spec.cwd) == ("app", 60, "/work")
    assert spec.environment == {"A": "1"}


def test_an_empty_environment_differs_from_none():
    assert parse(jobspec()).environment is None
    assert parse({"command": ["a"], "environment": {}}).environment == {}


def test_jobs_that_differ_only_in_command_share_one_request():
    first, second = (load(json.dumps(jobspec(tasks=[task(command=[name])]))) for name in "ab")
    assert first.request is second.request
    assert first.request != parse(jobspec(constraints={"ranks": ["0"]})).request


def test_tokens_are_dropped_everywhere_and_the_input_is_left_alone():
    secrets = {"SKERRY_TOKEN": "hunter2", "SKERRY_JOIN_TOKEN": "hunter2", "KEPT": "1"}
    full = jobspec(tasks=[task(attributes={"environment": secrets})], environment=secrets)
    for given in (full, {"command": ["a"], "environment": secrets}):
        before = copy.deepcopy(given)
        spec = parse(given)
        assert "hunter2" not in repr(spec)
        assert spec.environment == {"KEPT": "1"}
        assert given == before


def test_files_are_decoded_and_parents_come_first():
    files = {
        "d/text": {"mode": REGULAR, "encoding": "utf-8", "data": "é\0", "mtime": 5},
        "bin": {
            "mode": REGULAR,
            "encoding": "base64",
            "data": base64.encodebytes(b"\xff").decode(),
        },
        "conf": {"mode": REGULAR, "data": {"a": 1}},
        "link": {"mode": LINK, "data": "d/text"},
        "d": {"mode": DIRECTORY},
    }
    assert parse(jobspec(files=files)).files == (
        File("bin", REGULAR, b"\xff"),
        File("conf", REGULAR, b'{"a":1}'),
        File("d", DIRECTORY, b""),
        File("d/text", REGULAR, "é\0".encode(), 5),
        File("link", LINK, b"d/text"),
    )


def nested(depth):
    return vertex("rack", 1, nested(depth - 1)) if depth else slot()


def with_file(path, **entry):
    return jobspec(files={path: {"mode": REGULAR, **entry}})


THROUGH_A_LINK = {
    "a": {"mode": LINK, "data": "/x"},
    "a-": {"mode": REGULAR},
    "a/b": {"mode": REGULAR},
}
MISSPELT_DURATION = jobspec(version=1) | {"attributes": {"system": {"durtion": 5}}}
INVALID = [
    (jobspec([slot(1, {"type": "core", "cuont": 1})]), "/with/0/cuont", "did you mean 'count'"),
    (MISSPELT_DURATION, "/durtion", "did you mean 'duration'"),
    (jobspec(gpu={"modle": "A100"}), "/gpu/modle", "did you mean 'model'"),
    (jobspec(locality="require"), "/locality", "did you mean 'required'"),
    (jobspec(constraints={"property": ["a"]}), "/property", "did you mean 'properties'"),
    (jobspec(constraints={"hostlist": ["n[0-199999]"] * 2}), "/hostlist/1", "limit"),
    (jobspec(constraints={"hostlist": ["a," * 30000] * 2}), "/hostlist/1", "100000 characters"),
    (jobspec(constraints={"ranks": ["0-99999999999"]}), "/ranks/0", "at most"),
    (jobspec(gpu={"min_memory": "40"}), "/min_memory", "a number and a unit"),
    (jobspec([slot(1, vertex("memory", unit="pages"))]), "/unit", "not a unit"),
    (jobspec([slot(1, vertex("gpu", 0))]), "/resources/0/with", "at least one resource"),
    (jobspec([vertex("node")]), "/resources", "type 'slot'; found 'node'"),
    (jobspec([slot(1, slot())]), "/with/0/label", "used twice"),
    (jobspec([slot(1e300)]), "/count", "at most"),
    (jobspec([vertex("node", 2000, slot(2000))]), "/tasks", "limit of 1048576 tasks"),
    (jobspec([nested(20)]), "/with", "limit of 16"),
    (jobspec([slot(1, *[vertex("core")] * 256)]), "/with", "limit of 256 vertices"),
    (jobspec(duration=1e300), "/duration", "at most"),
    (jobspec(cwd="work"), "/cwd", "absolute"),
    (jobspec(environment={"A=B": "1"}), "/environment/A=B", "name of a variable"),
    (jobspec(environment={"A\0": "1"}), "/environment/A\0", "NUL"),
    (jobspec(environment={"A": "x" * limits.ARGUMENT_BYTES}), "/environment/A", "limit"),
    (jobspec(tasks=[task(command=["a", "\0"])]), "/tasks/0/command/1", "NUL"),
    (jobspec(tasks=[task(command=[""])]), "/tasks/0/command/0", "empty"),
    (jobspec(extra=[0] * limits.VALUES), "", "limit of 100000 values"),
    (with_file("../x"), "/files/..~1x", "relative path"),
    (with_file("/x"), "/files/~1x", "relative path"),
    (with_file("a\0"), "/files/a\0", "NUL"),
    (with_file("x" * 300), "x", "each name in it 255"),
    (with_file("x", mode=0o644), "/files/x/mode", "33188"),
    (with_file("x", mode=LINK), "/files/x/data", "target"),
    (with_file("x", encoding="base64", data="a*b"), "/files/x/data", "base64"),
    (jobspec(files=THROUGH_A_LINK), "/files/a~1b", "passes through 'a'"),
]


@pytest.mark.parametrize(("document", "pointer", "words"), INVALID)
def test_a_fault_has_its_pointer_and_what_was_expected(document, pointer, words):
    fault = only_fault(document)
    assert fault.pointer.endswith(pointer)
    assert words in fault.message


def test_a_key_cannot_act_on_the_terminal():
    assert str(only_fault({"command": ["a"], "\x1b[2J": 1})).isprintable()


@pytest.mark.parametrize(
    ("document", "pointer", "words"),
    [
        (jobspec(hugepages="512M"), f"{SYSTEM}/hugepages", "no effect"),
        (jobspec(bank="physics"), f"{SYSTEM}/bank", "no effect"),
        (jobspec(tasks=[task(command=["flux", "start", "-v", "x"])]), "/tasks/0/command", "'-v'"),
        (jobspec([slot(1, vertex("GPUs"))]), "/resources/0/with/0/type", "did you mean 'gpu'"),
        (jobspec(tasks=[task("other")]), "/tasks/0/slot", "runs in 'task'"),
        (jobspec([slot(), slot(label="idle")]), "/tasks", "'idle'"),
    ],
)
def test_what_has_no_effect_gets_a_warning(document, pointer, words):
    spec = parse(document)
    (warning,) = spec.warnings
    assert (warning.pointer, spec.unsupported) == (pointer, ())
    assert words in warning.message
    assert spec.tasks[0].slot == "task"


PER_GPU = {"per_resource": {"type": "gpu", "count": 1}}


@pytest.mark.parametrize(
    ("document", "name"),
    [
        (jobspec(dependencies=[{"scheme": "after-ok", "value": "f2"}]), "mean 'afterok'"),
        (jobspec(dependencies=[{"scheme": "afterok", "value": "setup"}]), "setup"),
        (jobspec(dependencies=[{"scheme": "begin-time", "value": "nan"}]), "seconds since"),
        (jobspec(retries="many"), "whole number"),
        (jobspec(retries=1, **{"retry-on": "failure"}), "a list"),
        (jobspec(retries=1, **{"retry-delay": "1m"}), "number of seconds"),
        (jobspec(retries=1, **{"retry-delay": -1}), "number of seconds"),
        (jobspec(**{"retry-on": ["timeout"]}), "needs 'retries'"),
        (jobspec(enviroment={}), "did you mean 'environment'"),
        (jobspec(dependency=[]), "did you mean 'dependencies'"),
        (jobspec(gpus=2), "short form"),
        (jobspec(container={"image": "x"}), "belongs in attributes.system.shell.options"),
        (jobspec(shell={"output": {}}), "belongs in attributes.system.shell.options"),
        (jobspec(tasks=[task(attributes={"cwd": "/"})]), "belongs in attributes.system"),
        (jobspec(gpu={"model": "A100"}), "asks for none"),
        (jobspec([slot(1, vertex("core", id="3"))]), "by id"),
        (jobspec([slot(1, vertex("gpu", unit="GB"))]), "takes no unit"),
        (with_file("x", encoding="utf-8", data="cut sho", size=9), "has 7 bytes"),
        (jobspec(nested=True, shell={"options": {"torch": 1}}), "runs once"),
        (jobspec(nested="yes"), "true or false"),
        (with_file("x", data="#!/bin/sh"), "in quotes"),
        (jobspec(dependencies=[{"scheme": "singleton", "value": "nightly"}]), "job's name"),
        (jobspec(dependencies=[{"scheme": "afterok", "value": "1", "scope": "x"}]), "unknown key"),
        (jobspec(tasks=[task(command=["flux", "start", "--test-size", "4", "x"])]), "--test-size"),
        (jobspec(tasks=[task(command=["flux", "start", "-s4", "x"])]), "'-s4'"),
        (with_file("x", encoding="blobvec", data=[]), "blobvec"),
        (jobspec(tasks=[task(command=["/usr/bin/flux", "broker"])]), "flux broker"),
        (jobspec([slot(), slot(2)]), "alternatives"),
        (jobspec([vertex("xor_slot", 1, vertex("core"), label="task")] * 2), "xor_slot"),
        (jobspec(tasks=[task(distribution="spiral")]), "spiral"),
        (jobspec(tasks=[task(count=PER_GPU)]), "holds no 'gpu'"),
        (jobspec([slot(), slot(label="db")], [task("tsak")]), "did you mean 'task'"),
    ],
)
def test_what_cannot_be_honoured_is_named(document, name):
    assert name in parse(document).unsupported[0].message


def test_a_stored_job_with_a_test_size_keeps_its_script():
    spec = parse(jobspec(tasks=[task(command=["flux", "start", "-s", "4", "./job.sh"])]))
    assert spec.tasks[0].command == ("./job.sh",)


def test_an_explicit_zero_turns_off_what_a_default_asks_for():
    spec = parse(build(["app"], gpus=0, gpu_model="A100", retries=0, retry_on="timeout"))
    assert spec.warnings == spec.unsupported == ()
    assert parse(build(["app"], gpu_model="A100")).unsupported
    assert parse(build(["app"], retry_on="timeout")).unsupported


def test_the_published_schema_is_a_valid_schema():
    assert Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema())


def printed_by_a_fresh_interpreter(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_ids_and_building_load_no_validator():
    loaded = printed_by_a_fresh_interpreter(
        "import sys; from skerry.jobspec import build, jobid, requires; print(*sys.modules)"
    )
    assert not {"orjson", "jsonschema", "jsonschema_rs", "yaml"} & set(loaded)


def test_parse_and_build_are_functions_whatever_was_imported_first():
    assert printed_by_a_fresh_interpreter(
        "import skerry.jobspec.parser; from skerry.jobspec import build, parse;"
        "print(parse(build(['app'])).name)"
    ) == ["app"]


@pytest.mark.parametrize("key", ["no-wait", "ports", "on-end"])
def test_an_attribute_of_the_wrong_type_is_refused(key):
    document = build(["true"])
    document["attributes"]["system"][key] = 1

    (fault,) = parse(document).unsupported

    assert fault.pointer == f"/attributes/system/{key}"
