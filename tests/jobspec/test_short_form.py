import pytest

from skerry.jobspec import parse
from tests.jobspec.documents import only_fault


def shape(resources):
    return ",".join(
        f"{each.type}[{each.count.min}{each.unit or ''}]{'x' if each.exclusive else ''}"
        + (f">({shape(each.children)})" if each.children else "")
        for each in resources
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "slot[1]>(core[1])"),
        ({"tasks": 1e1, "cores": 4, "gpus": 1}, "slot[10]>(core[4],gpu[1])"),
        ({"memory": "1.5GB"}, "slot[1]>(core[1],memory[1536MB])"),
        ({"gpu_memory": "10G"}, "slot[1]>(core[1],gpu-memory[10GB])"),
        ({"mig": "any"}, "slot[1]>(core[1],mig[1])"),
        ({"mig": "1g.10gb"}, "slot[1]>(core[1],mig-1g.10gb[1])"),
        ({"nodes": 2}, "node[2]x>(slot[1]>(core[1]))"),
        ({"nodes": 2, "cores": 4}, "node[2]>(slot[1]>(core[4]))"),
        ({"nodes": 2, "memory": "1GB"}, "node[2]>(slot[1]>(core[1],memory[1GB]))"),
        ({"nodes": 2, "exclusive": False}, "node[2]>(slot[1]>(core[1]))"),
        ({"nodes": 2, "gpus": 1, "exclusive": True}, "node[2]x>(slot[1]>(core[1],gpu[1]))"),
        ({"exclusive": True}, "node[1]x>(slot[1]>(core[1]))"),
    ],
)
def test_the_short_form_is_stored_as_the_jobspec_that_it_stands_for(keys, expected):
    spec = parse({"command": ["app"], **keys})
    assert shape(spec.request.resources) == expected
    assert "command" not in spec.document
    assert parse(spec.document) == spec


def test_gpu_memory_beside_gpus_chooses_among_whole_gpus():
    request = parse({"command": ["app"], "gpus": 2, "gpu_memory": "40GB"}).request
    assert shape(request.resources) == "slot[1]>(core[1],gpu[2])"
    assert request.gpu.min_memory == 40 << 30


@pytest.mark.parametrize(("written", "seconds"), [("30m", 1800), (1.5, 1.5), ("inf", 0)])
def test_a_duration_is_seconds_or_text(written, seconds):
    assert parse({"command": ["app"], "duration": written}).duration == seconds


@pytest.mark.parametrize(
    ("keys", "pointer", "words"),
    [
        ({"gpu": 1}, "/gpu", "did you mean 'gpus'"),
        ({"cpus": 4}, "/cpus", "did you mean 'cores'"),
        ({"env": {}}, "/env", "did you mean 'environment'"),
        ({"command": ["ls", None]}, "/command/1", "put it in quotes"),
        ({"command": "ls -l"}, "/command", "expected a list"),
        ({"command": ["a", "\0"]}, "/command/1", "NUL"),
        ({"cores": 0}, "/cores", "at least 1"),
        ({"memory": 8}, "/memory", '"8GB"'),
        ({"memory": "0GB"}, "/memory", "above 0"),
        ({"gpu_memory": "lots"}, "/gpu_memory", "not a size"),
        ({"duration": "1h30m"}, "/duration", "not a time limit"),
        ({"duration": "1e99d"}, "/duration", "at most"),
        ({"nodes": 3, "tasks": 2}, "/nodes", "at least 3 tasks"),
        ({"tasks": 2, "exclusive": True}, "/exclusive", "how many whole nodes"),
        ({"mig": "any", "gpus": 1}, "/mig", "not both"),
        ({"cwd": "here"}, "/cwd", "absolute"),
        ({"environment": {"A=": "1"}}, "/environment/A=", "name of a variable"),
    ],
)
def test_a_fault_points_into_what_the_user_wrote(keys, pointer, words):
    fault = only_fault({"command": ["app"], **keys})
    assert fault.pointer == pointer
    assert words in fault.message


def test_a_key_with_no_value_is_not_sent_to_look_for_quotes():
    assert only_fault({"command": ["app"], "name": None}).message == "expected a string, found null"


def test_a_misspelt_command_is_one_fault():
    assert str(only_fault({"comand": ["app"]})) == "/comand: unknown key; did you mean 'command'?"


def test_files_output_and_a_gpu_model_have_keys():
    files = {"run": "#!/bin/sh\n", "a/b": {"mode": 0o100644, "encoding": "base64", "data": "/w=="}}
    keys = {"files": files, "keep": ["out/*"], "output": "log", "gpus": 1, "gpu_model": "A100"}
    spec = parse({"command": ["app"], **keys})

    expected = [("a/b", 0o100644, b"\xff"), ("run", 0o100700, b"#!/bin/sh\n")]
    assert [file[:3] for file in spec.files] == expected
    assert (spec.keep, spec.shell.stderr.path, spec.request.gpu.model) == (
        ("out/*",),
        "log",
        "A100",
    )


@pytest.mark.parametrize(
    ("keys", "pointer"),
    [({"files": {"../a": ""}}, "/files/..~1a"), ({"output": "{{no}}"}, "/output")],
)
def test_a_fault_in_those_points_into_the_short_form(keys, pointer):
    assert only_fault({"command": ["app"], **keys}).pointer == pointer
