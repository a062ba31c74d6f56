"""The worked example, run as its README says, only smaller."""

import os
import re
import subprocess
import sys

import pytest

from tests.daemon import EXAMPLES, GPU_NODE, SKERRY

pytestmark = pytest.mark.slow


def test_the_campaign_runs_every_stage_and_reports_occupancy(tmp_path):
    rehearsal = [*SKERRY, "start", "--topology", GPU_NODE, "--"]
    campaign = [sys.executable, EXAMPLES / "campaign/campaign.py", "--rounds=4", "--seconds=0.2"]
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}

    printed = subprocess.check_output([*rehearsal, *campaign], cwd=tmp_path, env=env, text=True)

    assert "16 simulations on 4 GPUs and 40 cores" in printed and "48 jobs completed" in printed
    shares = [float(share) for share in re.findall(r"([\d.]+)%", printed)]
    assert len(shares) == 4 and all(0 < share <= 100 for share in shares)
    assert not list(tmp_path.glob("campaign-*"))
