"""The CNN example learns through the kernels, and follows its torch.nn twin."""

import re
from pathlib import Path

import pytest

from helpers import run_python


def test_one_epoch_follows_its_twin():
    output = run_python(Path(__file__).parents[2] / "examples" / "digits_cnn.py", "--epochs", 1)
    ours, theirs = map(float, re.search(r"^ +1 +(\S+) +(\S+)$", output, re.MULTILINE).groups())
    assert ours == pytest.approx(theirs, rel=5e-3)
    accuracy, launches = re.search(r"accuracy: (\S+)%, from (\d+) Triton", output).groups()
    assert float(accuracy) > 75
    assert int(launches) >= 3
