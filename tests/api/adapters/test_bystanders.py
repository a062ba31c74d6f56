"""Skerry's hooks lie in other tools' places, and must trouble nobody who does not use them."""

import subprocess

from tests import needs
from tests.installs import TOOLS_LOCK, site_packages, uv

LOAD_THE_TOOLS = """
import sys
from maestrowf.interfaces import ScriptAdapterFactory
from psij import JobExecutor
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

for names in (
    ScriptAdapterFactory.get_valid_adapters(),
    JobExecutor.get_executor_names(),
    ExecutorPluginRegistry().get_registered_plugins(),
):
    print("local" in names, "skerry" in names)
print(*sorted(name for name in sys.modules if name.startswith("skerry.")))
"""

FIND_THE_TOOLS = """
import importlib, importlib.metadata, pkgutil

tools = {"maestrowf", "psij", "psij-python", "snakemake", "dask"}
print(tools & {module.name for module in pkgutil.iter_modules()})
print(tools & {distribution.name for distribution in importlib.metadata.distributions()})
for name in "maestrowf.maestro", "maestrowf.abstracts", "psij", "snakemake", "dask":
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        continue
    print(name)
"""


def python(home, text, **options):
    command = [home / "bin/python", "-c", text]
    return subprocess.run(command, cwd=home, capture_output=True, text=True, **options)


@needs.maestro
def test_the_tools_find_skerry_and_load_next_to_none_of_it(installs):
    loaded = python(installs.with_tools(), LOAD_THE_TOOLS)

    *found, modules = loaded.stdout.splitlines()
    assert (found, loaded.stderr) == (["True True"] * 3, "")
    assert set(modules.split()) <= {
        "skerry.api",
        "skerry.api.adapters",
        "skerry.api.adapters.maestro",
        "skerry.api.adapters.snakemake",
        "skerry.jobspec",
        "skerry.jobspec.errors",
    }


def test_skerry_alone_does_not_pass_for_a_tool_or_hide_one_that_lies_elsewhere(installs):
    assert python(installs.alone(), FIND_THE_TOOLS).stdout == "set()\nset()\n"

    elsewhere = site_packages(installs.with_tools())
    text = (
        f"import sys; sys.path.append('{elsewhere}'); import maestrowf; print(maestrowf.__file__)"
    )
    assert python(installs.alone(), text).stdout == f"{elsewhere}/maestrowf/__init__.py\n"


@needs.maestro
def test_a_broken_skerry_leaves_maestro_working(installs):
    text = """if True:
        import sys
        sys.modules["skerry.api.adapters.maestro"] = None
        from maestrowf.interfaces import ScriptAdapterFactory
        print(*sorted(ScriptAdapterFactory.get_valid_adapters()))
    """
    assert python(installs.with_tools(), text).stdout == "flux local lsf slurm\n"


def test_installing_changes_no_file_of_a_tool_and_uninstalling_leaves_none(installs, tmp_path):
    def files():
        return {path: path.read_bytes() for path in target.rglob("*") if path.is_file()}

    target = tmp_path / "venv"
    uv("venv", "--python", installs.alone() / "bin/python", target)
    pins = "--no-deps", "--constraint", TOOLS_LOCK
    uv("pip", "install", "--python", target, *pins, "maestrowf", "psij-python")
    before = files()

    uv("pip", "install", "--python", target, "--no-deps", installs.wheel())
    assert before.items() < files().items()
    uv("pip", "uninstall", "--python", target, "skerry")

    assert files() == before
