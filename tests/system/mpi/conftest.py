import subprocess
from pathlib import Path

import pytest

from tests import needs
from tests.scheduler.node.conftest import contained, node

__all__ = ["contained", "node"]


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """The path of ranks.c, built with MPICH."""
    program = tmp_path_factory.mktemp("mpi") / "ranks"
    source = Path(__file__).with_name("ranks.c")
    subprocess.run([needs.program("mpicc.mpich"), "-o", program, source], check=True)
    return str(program)
