"""Two processes on this machine's CPU, which talk over the loopback interface and interpret the kernels."""

import re
import socket
from pathlib import Path

import pytest

from helpers import run_python

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _loopback_and_no_gpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_ddp_and_fsdp2_match_one_process_and_a_dtensor_runs_the_reference(tmp_path):
    output = run_python(ROOT / "tests" / "support" / "two_ranks.py", tmp_path / "meeting", interpret=True)
    assert sorted(re.findall(r"rank (\d) agrees", output)) == ["0", "1"]


def test_the_example_starts_with_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    output = run_python(*torchrun, ROOT / "examples" / "ddp.py", "--epochs=2", interpret=True)
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.5 * first
    assert "2 processes hold the same weights" in output
