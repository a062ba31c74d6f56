import pytest

from skerry.jobspec import parse
from skerry.jobspec.model import Affinity, ShellOptions, Stream
from tests.jobspec.documents import only_fault, with_options

OPTIONS = "/attributes/system/shell/options/"
TO_FILE = {"type": "file", "path": "out-{{id}}", "label": True}
FILE = Stream("out-{{id}}", label=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"output": {"stdout": TO_FILE}}, {"stdout": FILE, "stderr": FILE}),
        ({"output": {"stdout": TO_FILE, "stderr": {"type": "kvs"}}}, {"stdout": FILE}),
        ({"output": {"stderr": TO_FILE, "mode": "append"}}, {"stderr": FILE, "append": True}),
        ({"output": {"limit": "10M"}}, {"output_limit": 10 << 20}),
        ({"input": {"stdin": {"type": "file", "path": "in"}}}, {"stdin": "in"}),
        ({"gpu-affinity": "per-task"}, {"gpu_affinity": Affinity("per-task")}),
        (
            {"cpu-affinity": "map:4,0-1;0x6;0x1,0x00000000"},
            {"cpu_affinity": Affinity("map", ((0, 1, 4), (1, 2), (32,)))},
        ),
        ({"gpu-ids": "uuid", "exit-on-error": 1}, {"gpu_uuids": True, "exit_on_error": True}),
        ({"per-resource": {"type": "node"}}, {"per_resource": ("node", 1)}),
        ({"rlimit": {"nofile": 1e3, "as": -1}}, {"rlimits": (("nofile", 1000), ("as", -1))}),
        ({"exit-timeout": "none"}, {"exit_timeout": float("inf")}),
        ({"exit-timeout": "2m"}, {"exit_timeout": 120}),
        ({"mpi": "none"}, {}),
        ({"pmi": "off"}, {"pmi": False}),
        ({"pmi": False}, {"pmi": False}),
        ({"pmi": "simple"}, {"pmi": True}),
        ({"pmi": "pmi2,pmi1", "torch": 1}, {"pmi": True, "torch": True}),
        ({"signal": 1}, {"signal": (10, 60)}),
        ({"signal": {"signum": 15, "timeleft": "5s"}}, {"signal": (15, 5)}),
        ({"taskmap": {"scheme": "cyclic"}}, {"taskmap": ("cyclic", "1")}),
        ({"taskmap": {"scheme": "manual", "value": "0"}}, {"taskmap": ("manual", "0")}),
    ],
)
def test_an_option_is_read(options, expected):
    spec = parse(with_options(options, duration=600))
    assert spec.shell == ShellOptions(**expected)
    assert spec.warnings == spec.unsupported == ()


@pytest.mark.parametrize(
    ("options", "pointer", "words"),
    [
        ({"output": {"stdout": {"path": "{{job_id}}"}}}, "output/stdout/path", "mean {{jobid}}"),
        ({"output": {"stdout": {"path": "{{ id }}"}}}, "output/stdout/path", "mean {{id}}"),
        ({"output": {"stdout": {"type": "file"}}}, "output/stdout/path", "empty"),
        ({"output": {"limit": "lots"}}, "output/limit", "not a size"),
        ({"cpu-affinity": "per_task"}, "cpu-affinity", "did you mean 'per-task'"),
        ({"cpu-affinity": "map:0;"}, "cpu-affinity", "must name ids"),
        ({"cpu-affinity": "map:0-99999999999"}, "cpu-affinity", "0 to 8191"),
        ({"gpu-affinity": "map:" + "0-8000;" * 9}, "gpu-affinity", "limit"),
        ({"rlimit": {"nofiles": 1}}, "rlimit/nofiles", "did you mean 'nofile'"),
        ({"rlimit": {"core": -2}}, "rlimit/core", "at least -1"),
        ({"signal": {"signum": 99}}, "signal/signum", "at most 64"),
        ({"signal": {"timeleft": "inf"}}, "signal/timeleft", "at most"),
        ({"exit-timeout": "soon"}, "exit-timeout", "not a duration"),
        ({"taskmap": {"scheme": "cyclic", "value": "0"}}, "taskmap/value", "stride"),
        ({"taskmap": {"scheme": "manual", "value": "0;1"}}, "taskmap/value", "the job has 1"),
    ],
)
def test_a_bad_value_is_refused(options, pointer, words):
    fault = only_fault(with_options(options))
    assert fault.pointer == OPTIONS + pointer
    assert words in fault.message


@pytest.mark.parametrize(
    ("options", "pointer", "words"),
    [
        ({"mpibind": "verbose:1"}, "mpibind", "no effect"),
        ({"pmi": "pmix,simple"}, "pmi", "only PMI-1"),
        ({"mpi": "spectrum"}, "mpi", "no effect"),
        ({"cpu-affinity": "verbose,per-task"}, "cpu-affinity", "'verbose' has no effect"),
        ({"signal": 1}, "signal", "no time limit"),
    ],
)
def test_an_option_without_effect_gets_a_warning(options, pointer, words):
    (warning,) = parse(with_options(options, duration=0)).warnings
    assert warning.pointer == OPTIONS + pointer
    assert words in warning.message


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"taskmap": {"scheme": "spiral"}}, "spiral"),
        ({"pty": 1}, "pty"),
        ({"gpu_affinity": "per-task"}, "did you mean 'gpu-affinity'"),
        ({"retries": 3}, "belongs in attributes.system"),
        ({"output": {"stdout": {"path": "slurm-%j.out"}}}, "write {{id}}"),
        ({"output": {"stderr": {"path": "run-{id}.err"}}}, "write {{id}}"),
        ({"userrc": "setup.lua"}, "userrc"),
        ({"pmi": "pmix"}, "only PMI-1"),
        ({"output": {"stdot": {}}}, "did you mean 'stdout'"),
        ({"output": {"path": "out"}}, "stdout"),
        ({"output": {"stdout": {"type": "kvs", "path": "out"}}}, "needs the type 'file'"),
        ({"input": {"stdin": {"file": "deck"}}}, "path"),
        ({"pty": {"interactive": 1}, "input": {"stdin": {"path": "deck"}}}, "with a terminal"),
        ({"pty": {"interactive": 1, "rows": -1}}, "rows and columns"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(options, name):
    (fault,) = parse(with_options(options)).unsupported
    assert name in fault.message


def test_what_flux_writes_for_unbuffered_io_passes():
    output = {"stdout": {"buffer": {"type": "none"}}, "batch-timeout": 0.05}
    spec = parse(with_options({"output": output, "input": {"batch-timeout": 0}}))
    assert spec.warnings == spec.unsupported == ()


@pytest.mark.parametrize(
    "path",
    ["50%jump.txt", "a%20b", "10%3A30/caf%C3%A9/run%20a.txt", "{{id}}", "{{{id}}}", "{identity}"],
)
def test_a_path_may_hold_percent_signs_and_braces(path):
    assert not parse(with_options({"output": {"stdout": {"path": path}}})).unsupported
