"""Starts Skerry's own Python programs."""

import sys
from pathlib import Path


def running(module: str, *, in_a_job: bool = False) -> list[str]:
    """Return the command that runs a module, under PYTHONPATH and its kin only if this process is.

    The command looks last where this process looks, since one of them may have led to Skerry.
    """
    ours = sys.path if sys.flags.safe_path else sys.path[1:]
    places = list(dict.fromkeys([str(Path(__file__).parents[3]), *ours]))
    program = (
        f"import runpy, sys; sys.path += {places!a}; "
        f"runpy.run_module({module!a}, run_name='__main__', alter_sys=True)"
    )
    flags = "-I" if in_a_job else "-EP" if sys.flags.ignore_environment else "-P"
    return [sys.executable, flags + "s" * sys.flags.no_user_site, "-c", program]
