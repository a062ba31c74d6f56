import subprocess

import pytest

from tests import needs


@pytest.fixture
def first_gpu():
    query = [needs.program("nvidia-smi"), "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    if not found or not found[0].startswith("GPU-"):
        pytest.skip("needs an NVIDIA GPU")
    return found[0]
