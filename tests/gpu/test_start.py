"""A real NVIDIA GPU, reached through `skerry start` and a nested instance."""

import json
import shlex

import pytest

from tests.api.start.started import Started
from tests.daemon import SKERRY
from tests.gpu.jobs import (
    ENVIRONMENT,
    KERNEL,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_a_kernel_runs_in_a_batch_script_in_a_private_instance(first_gpu, tmp_path):
    skerry, kernel = shlex.join(SKERRY), shlex.join(KERNEL)
    (script := tmp_path / "sweep.sh").write_text(
        f"#!/bin/sh -e\n{skerry} run -g1 {kernel}\n{skerry} run {kernel}\n"
    )
    output = tmp_path / "reports"
    batch = [*SKERRY, "batch", "-c2", "-g1", "--output", output, script]
    env = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": first_gpu}
    with Started("--wait", command=batch, env=env) as started:
        assert started.finish() == 0
    with_gpu, without = map(json.loads, output.read_text().splitlines())
    assert (with_gpu["gpus"], with_gpu["result"]) == ([first_gpu], [0, 2, 4, 6, 8, 10, 12, 14])
    assert without["gpus"] == []
