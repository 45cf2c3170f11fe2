"""Level 1 of linear and the activations: `out=`, workspaces, replay and bad input."""

import copy

import pytest
import torch

from helpers import LAYOUTS, Operators, misaligned, randn, run_python
from tilewise import activations, kernels
from tilewise.kernels.activation import op as pointwise
from tilewise.kernels.linear import op as launchers
from tilewise.kernels.runtime import pinned, recording
from tilewise.kernels.runtime.settings import invalidate
from tilewise.nn import functional as F


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [activations.relu, activations.gelu, activations.tanh], ids=repr)
def test_forward_and_backward_into_buffers(activation, layout, runs_kernels):
    x, w, b, dy = randn(2, 5, 7, grad=True), randn(9, 7, grad=True), randn(9, grad=True), randn(2, 5, 9)
    expected = activation.reference(x @ w.T + b)
    y, saved, *grads = (layout(torch.ones_like(t)) for t in (dy, dy, x, w, b))
    versions = [t._version for t in (y, saved, *grads)]
    assert kernels.linear(x, w, b, activation=activation, out=y, saved=saved) is y
    found = kernels.linear_backward(dy, x, w, activation=activation, saved=saved, out=grads, accumulate=True)
    assert all(a is b for a, b in zip(found, grads, strict=True))
    assert all(t._version > version for t, version in zip((y, saved, *grads), versions, strict=True))
    torch.testing.assert_close([y, *grads], [expected, *(1 + g for g in torch.autograd.grad(expected, (x, w, b), dy))])


def test_activations_forward_and_backward(runs_kernels):
    x, up, dy = randn(5, 7, grad=True), randn(5, 7, grad=True), randn(5, 7)
    for activation in (activations.relu, activations.gelu, activations.sigmoid):
        y = kernels.activate(x, activation)
        found = kernels.activate_backward(dy, y if activation.saves == "output" else x, activation)
        torch.testing.assert_close(found, *torch.autograd.grad(activation.reference(x), x, dy))
        expected = activation.reference(x) * up
        torch.testing.assert_close(kernels.gated(x, up, activation), expected)
        dup = torch.ones_like(up)
        assert kernels.gated_backward(dy, x, up, activation, out=(None, dup), accumulate=True).gate is None
        torch.testing.assert_close(dup - 1, *torch.autograd.grad(expected, up, dy))


def test_a_warm_workspace_allocates_nothing():
    x, w, dy = randn(6, 4, 40).transpose(0, 1), randn(9, 40), randn(4, 6, 9)
    y, saved, grads = torch.empty_like(dy), torch.empty_like(dy), [torch.empty_like(t) for t in (x, w, w[:, 0])]
    workspace = kernels.Workspace()

    def step():
        kernels.linear(x, w, activation="gelu", out=y, saved=saved, workspace=workspace)
        kernels.linear_backward(dy, x, w, activation="gelu", saved=saved, out=grads, workspace=workspace)

    with pinned("matmul", splits=2, block_k=16):
        step()
        size = workspace.nbytes
        with Operators() as operators:
            step()
    assert not operators.allocated
    assert workspace.nbytes == size > 0
    assert copy.deepcopy(workspace).nbytes == 0
    workspace.clear()
    assert workspace.nbytes == 0


@pytest.mark.parametrize("workspace", [None, kernels.Workspace()])
def test_replay_skips_the_launcher_and_follows_new_tensors(workspace, monkeypatch):
    calls = []
    original = launchers.multiply_all
    monkeypatch.setattr(launchers, "multiply_all", lambda *args: calls.append(original(*args)))
    with pinned("matmul", splits=2, block_k=16):
        kept = []
        for _ in range(5):
            x, w = randn(3, 48)[1:, 4:44], randn(9, 40)
            kept.append((kernels.linear(x, w, activation="relu", workspace=workspace), (x @ w.T).relu()))
        assert len(calls) == 2
        kept.append((kernels.linear(x, misaligned(w), activation="relu", workspace=workspace), kept[-1][1]))
        assert len(calls) == 3
    torch.testing.assert_close(*zip(*kept, strict=True))


def test_replay_tells_apart_arguments_that_were_one_tensor(runs_kernels):
    for _ in range(3):
        x = randn(6, 6)
        torch.testing.assert_close(kernels.linear(x, x), x @ x.T)
    w = randn(6, 6)
    torch.testing.assert_close(kernels.linear(x, w), x @ w.T)


def test_replay_returns_the_out_that_it_was_given(runs_kernels):
    x = randn(6)
    for out in (x, x, x, x.detach()):
        assert kernels.activate(x, "relu", out=out) is out


def test_the_halves_of_one_tensor_are_replayed(monkeypatch):
    invalidate()  # after other shapes, the launcher would also run to be recorded for all
    calls = []
    original = pointwise._activate
    monkeypatch.setattr(pointwise, "_activate", lambda *args: calls.append(original(*args)))
    for _ in range(4):
        x = randn(3, 14)
        torch.testing.assert_close(F.glu(x), torch.nn.functional.glu(x))
    assert len(calls) == 2


def test_disjoint_slices_of_one_buffer_may_be_input_and_output(runs_kernels):
    buffer, w = randn(5, 12), randn(6, 6)
    for _ in range(3):
        kernels.linear(buffer[:, :6], w, out=buffer[:, 6:])
        torch.testing.assert_close(buffer[:, 6:], buffer[:, :6] @ w.T)
    expected = buffer[:, 6:] * 2
    torch.testing.assert_close(kernels.linear(buffer[:, :6], w, residual=buffer[:, 6:], out=buffer[:, 6:]), expected)


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


BAD = {
    "features": (lambda x, w: F.linear(x[:, :3], w), RuntimeError, r"\(4, 3\) has 3 features.*expects 4"),
    "weight rank": (lambda x, w: F.linear(x, w[None]), RuntimeError, r"weight \[out, in\]"),
    "scalar input": (lambda x, w: F.linear(x[0, 0], w), RuntimeError, r"input must be \[..., in\]"),
    "dtype": (lambda x, w: F.linear(x, w.half()), RuntimeError, "weight has dtype torch.float16"),
    "bias": (lambda x, w: F.linear(x, w, w[0, :3]), RuntimeError, r"bias has shape \(3,\)"),
    "residual": (lambda x, w: F.linear(x, w, residual=x[None]), RuntimeError, "residual.*does not broadcast"),
    "not a tensor": (lambda x, w: F.linear(x, [1.0]), TypeError, "weight must be a Tensor, but got list"),
    "device": (lambda x, w: kernels.linear(x, w.to("meta")), RuntimeError, "weight is on meta"),
    "name": (lambda x, w: F.linear(x, w, activation="GELU"), ValueError, "did you mean 'gelu'"),
    "function": (lambda x, w: F.linear(x, w, activation=torch.relu), TypeError, "tilewise.Activation"),
    "out shape": (lambda x, w: kernels.linear(x, w, out=randn(4, 5)), RuntimeError, r"out has shape \(4, 5\)"),
    "out dtype": (lambda x, w: kernels.linear(x, w, out=x.half()), RuntimeError, "out has dtype"),
    "out device": (lambda x, w: kernels.linear(x, w, out=x.to("meta")), RuntimeError, "out is on meta"),
    "out is input": (lambda x, w: kernels.linear(x, w, out=x), RuntimeError, "out overlaps input"),
    "out transposed": (lambda x, w: kernels.activate(x, "relu", out=x.T), RuntimeError, "out overlaps input"),
    "out shifted": (lambda x, w: kernels.activate(x[1:], "relu", out=x[:-1]), RuntimeError, "overlaps"),
    "out expanded": (lambda x, w: F.relu(x[:1].expand(4, 4), inplace=True), RuntimeError, "single memory location"),
    "out of two": (lambda x, w: kernels.linear_backward(x, x, w, out=(x, w)), TypeError, r"\(input, weight, bias\)"),
    "no saved": (lambda x, w: kernels.linear_backward(x, x, w, activation="relu"), ValueError, "saved="),
    "nothing to add to": (lambda x, w: kernels.linear_backward(x, x, w, accumulate=True), ValueError, "needs out="),
    "gradient shape": (lambda x, w: kernels.linear_backward(x[1:], x, w), RuntimeError, "grad_output has shape"),
    "workspace": (lambda x, w: kernels.linear(x, w, workspace=x), TypeError, "must be a kernels.Workspace"),
    "integers in place": (lambda x, w: F.activate(x.long(), "tanh", inplace=True), RuntimeError, "can't be cast"),
    "no memory": (lambda x, w: F.linear(x, freed(w)), RuntimeError, "has no memory"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_before_any_launch(case):
    call, error, message = BAD[case]
    x, w = randn(4, 4), randn(4, 4)
    with recording() as launches, pytest.raises(error, match=message):
        call(x, w)
    assert not launches


def test_cpu_tensors_run_the_reference_without_the_interpreter():
    program = """
import sys, torch, tilewise
from tilewise import kernels, nn
assert "torch._dynamo" not in sys.modules, "importing should be quick"
layer, x, dy = nn.Linear(4, 6, activation="gelu"), torch.randn(5, 4, requires_grad=True), torch.randn(5, 6)
with kernels.runtime.recording() as launches:
    y, saved = layer(x), torch.empty(5, 6)
    again = kernels.linear(x, layer.weight, layer.bias, activation="gelu", saved=saved)
    grads = kernels.linear_backward(dy, x, layer.weight, activation="gelu", saved=saved)
    torch.testing.assert_close([again, *grads], [y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)])
    torch.testing.assert_close(kernels.activate(saved, "gelu", out=saved), y)
print(len(launches), "launches")
"""
    assert run_python("-c", program, interpret=False) == "0 launches\n"
