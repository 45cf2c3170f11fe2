"""The rules under `torch.compile`, with Inductor: as the backend "tilewise", and for a converted model."""

import copy

import pytest
import torch
from torch.testing import assert_close

from blocks import block
from helpers import DEVICE, names, randn, run_python
from tilewise import convert
from tilewise.kernels.runtime import recording

WAYS = {
    "backend": lambda model, **options: torch.compile(model, backend="tilewise", **options),
    "converted": lambda model, **options: torch.compile(convert(model), **options),
}


def gated(m, x):
    return x.sigmoid() * m.b(torch.nn.functional.gelu(m.a(m.norm(x))))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_step_with_changing_sizes(way, autocast):
    torch.compiler.reset()
    theirs = block(gated)
    ours = WAYS[way](copy.deepcopy(theirs), fullgraph=True, dynamic=True)
    for rows in (3, 5):
        x, outcomes = randn(2, rows, 4, grad=True), []
        for model in (theirs, ours):
            with recording() as launches:
                with torch.autocast(DEVICE, torch.float16, enabled=autocast):
                    y = model(x)
                outcomes.append((y, torch.autograd.grad(y.sum(), [x, model.a.weight, model.norm.bias])))
        assert any("norm" in name for name in names(launches)) and any("matmul" in name for name in names(launches))
        assert names(launches).count("activate") == 1  # the gate. The GELU is inside a product
        assert_close(*outcomes, **({"rtol": 1e-2, "atol": 1e-2} if autocast else {}))


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_of_only_our_kernels_is_replayed(way, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: pytest.fail("Inductor ran"))
    theirs = block(lambda m, x: m.b(torch.nn.functional.gelu(m.a(m.norm(x)))).flatten(1))
    ours = WAYS[way](copy.deepcopy(theirs), fullgraph=True)
    for rows in (3, 3, 3, 3, 5, 6):
        x = randn(2, rows, 4, grad=True)
        with recording() as launches:
            outcomes = [(y := model(x), torch.autograd.grad(y.sum(), x)) for model in (theirs, ours)]
        assert any("matmul" in name for name in names(launches))
        assert_close(*outcomes)


def test_the_backend_needs_no_import():
    script = "import torch; print(torch._dynamo.lookup_backend('tilewise').__module__)"
    assert run_python("-c", script).strip() == "tilewise.nn.graph.tracing"
