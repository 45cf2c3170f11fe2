"""What attention, the 8-bit product, the modulated norm and the plain linear layer have in common."""

import re
from pathlib import Path

import pytest

from helpers import run_python

ROOT = Path(__file__).parents[2]


def test_inspect_finds_no_fault_in_one_variant_of_each_kernel():
    files = [ROOT / "examples" / f"{name}.py" for name in ("attention", "int8", "modulated_norm", "plain_linear")]
    printed = run_python("-m", "tilewise", "inspect", *files, "--shape", "batch=1024", "--sample", 9, interpret=False)
    assert "Variants compiled: 9. Faults: 0." in printed


@pytest.mark.parametrize(
    ("page", "name"), [("attention.md", "attention.py"), ("ops.md", "int8.py"), ("plain-linear.md", "plain_linear.py")]
)
def test_the_docs_quote_them(page, name):
    blocks = re.findall(r"^```py\n((?:    |def ).*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    assert blocks and all(block in (ROOT / "examples" / name).read_text() for block in blocks)
