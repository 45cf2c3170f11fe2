"""The MLP example learns through the kernels, and follows its torch.nn twin."""

import re
from pathlib import Path

import pytest

from helpers import run_python


def test_it_follows_its_twin_to_over_95_percent(tmp_path):
    output = run_python(Path(__file__).parents[2] / "examples" / "digits_mlp.py", "--plot", tmp_path / "losses.png")
    losses = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE)]
    ours, theirs = zip(*losses, strict=True)
    assert len(ours) == 12
    assert ours == pytest.approx(theirs, abs=1e-4)
    accuracy, launches = re.search(r"accuracy: (\S+)%, from (\d+) Triton", output).groups()
    assert float(accuracy) > 95
    assert int(launches) >= 2
    assert (tmp_path / "losses.png").stat().st_size > 5000
