"""A debugger on a real GPU, through a terminal that outlives the daemon."""

import os

import pytest

from tests.terminals import Session

pytestmark = pytest.mark.gpu

PROGRAM = """import torch
x = torch.arange(4, device="cuda")
breakpoint()
x *= 2
x += 1
print("sum", x.sum().item(), "on", x.device)
"""


def test_a_pytorch_program_is_stepped_through_while_the_daemon_is_restarted(serve, first_gpu):
    python = os.environ.get("TORCH_PYTHON") or pytest.skip("needs TORCH_PYTHON, one with PyTorch")
    daemon = serve(env={"CUDA_VISIBLE_DEVICES": first_gpu})
    (daemon.directory / "train.py").write_text(PROGRAM)
    with Session(daemon, "run", "--pty", "-g1", python, "train.py") as session:
        session.expect(r"\(Pdb\)", timeout=90)
        session.ask("until 5", r"-> x \+= 1")
        daemon.restart(kill=True)
        session.ask("p x", r"tensor\(\[0, 2, 4, 6\], device='cuda:0'\)")
        listed = daemon.cli("exec", daemon.jobs()[0]["id"], "nvidia-smi", "-L")
        assert first_gpu in listed.stdout
        daemon.restart()
        session.ask("next", "-> print")
        session.ask("continue", "sum 16 on cuda:0")
        assert (session.wait(), session.modes) == (0, session.modes_at_first)
