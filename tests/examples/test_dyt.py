"""The Op of the tutorial, through the commands that the tutorial gives."""

import re
from pathlib import Path

import pytest
import torch

from helpers import randn, run_python
from tilewise.benchmarks import load, suites
from tilewise.benchmarks.report.results import BenchmarkError

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "dyt.py"


def test_it_keeps_the_promises_and_is_explained():
    printed = run_python(EXAMPLE)
    assert "keeps the promises" in printed and "DyT (1): runs the Op DynamicTanh" in printed


def test_the_docs_quote_it():
    blocks = re.findall(r"^```py\n((?:@triton|class ).*?)^```", (ROOT / "docs/ops.md").read_text(), re.M | re.S)
    assert blocks and all(block in EXAMPLE.read_text() for block in blocks)


def test_it_is_replayed():
    op = suites.import_file(EXAMPLE).DynamicTanh()
    inputs = tuple(randn(*shape, grad=True) for shape in op.cases[0])
    for _ in range(3):
        y = op(*inputs)
        y.backward(torch.ones_like(y))
    assert op.launchers.train.find(inputs) and op.launchers.backward.recordings


def test_bench_takes_its_file(tmp_path):
    run_python("-m", "tilewise", "bench", EXAMPLE, "--out", tmp_path, "--dtype", "bf16", "--compile", "none")
    rows = [row for row in load(tmp_path / "results.json").rows if row.provider == "dynamic_tanh"]
    assert rows and not any(row.is_broken for row in rows) and list((tmp_path / "plots").glob("*.png"))


def test_inspect_dumps_its_code(tmp_path):
    run_python("-m", "tilewise", "inspect", EXAMPLE, "--sample", 1, "--dump", tmp_path, interpret=False)
    texts = {file.suffix: file.read_text() for file in tmp_path.iterdir()}
    assert "tt.load" in texts[".ttir"] and "ld.global" in texts[".ptx"] and "LDG" in texts[".sass"]


def test_an_op_without_cases_is_told_what_to_add(tmp_path):
    (tmp_path / "mine.py").write_text(re.sub(r"    cases = .*", "", EXAMPLE.read_text()))
    with pytest.raises(BenchmarkError, match=r"DynamicTanh.cases must list a shape for each of \(x, alpha"):
        suites.load([str(tmp_path / "mine.py")])
