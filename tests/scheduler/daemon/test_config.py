import shutil

import pytest

from tests.daemon import GPU_NODE, Daemon
from tests.preloaded import refused_start

CLEAN = 'topology = "node.xml"\nnodes = 3\nexec = "none"\nreserve-cpus = "2"\n'


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace('-cpus = "2"', "_cpus = [2]")],
    ids=["clean", "as Windows saves it", "underscore and list"],
)
def test_options_stand_in_the_config_file_and_the_command_line_overrides_them(
    serve, tmp_path, text
):
    shutil.copy(GPU_NODE, tmp_path / "node.xml")
    (tmp_path / "skerry.toml").write_bytes(text.encode())

    totals = serve("--config", tmp_path / "skerry.toml", "--nodes", 2).resources()["totals"]

    assert (totals["nodes"], totals["cores"]["total"]) == (2, 78)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('toplogy = "x"', "did you mean 'topology'"),
        ('use-isolated = "no"', "true or false"),
        ("nodes = true", "expected N"),
        ("nodes = ", "line 1"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "skerry.toml").write_text(text + "\n")
    never_started = Daemon(tmp_path, [])

    options = "--config", "skerry.toml", "--state", "state"
    code, errors = refused_start(*options, env=never_started.env, cwd=tmp_path)

    never_started.runtime.rmdir()
    assert code == 1
    assert words in errors
