"""Linear and the activations with the rest of autograd: graphs, autocast, compilation and transforms."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, linear_reference, names, needs_gpu, only_kernels, randn, saved_tensors
from tilewise.autograd import autocast
from tilewise.kernels.runtime import pinned, recording
from tilewise.nn import functional as F

SAVES = [None, "relu", "gelu", "tanh"]  # nothing, a mask, the input, the output


def operands(dtype=torch.float32, rows=5):
    return [randn(*shape, dtype=dtype, grad=True) for shape in ((rows, 4), (6, 4), (6,), (rows, 6))]


def fused(activation):
    return lambda x, w, b, r: F.linear(x, w, b, activation=activation, residual=r)


def unfused(activation):
    return lambda *args: linear_reference(*args, tilewise.registered_activations().get(activation))


def results(function, args):
    y = function(*args)
    dy = torch.arange(y.numel(), device=DEVICE).view(y.shape).sin().to(y.dtype)
    return y, *torch.autograd.grad(y, args, dy)


@pytest.mark.parametrize("activation", SAVES)
def test_first_and_second_derivatives(activation):
    args = operands(torch.float64)
    assert torch.autograd.gradcheck(fused(activation), args, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused(activation), args, fast_mode=True)


def test_second_derivatives_run_on_our_kernels():
    x, w, b, _ = operands()
    dy, v = randn(5, 6, grad=True), randn(5, 4)
    with only_kernels():
        (dx,) = torch.autograd.grad(F.linear(x, w, b), x, dy, create_graph=True)
        (dw,) = torch.autograd.grad(dx, w, v)
    torch.testing.assert_close(dw, dy.T @ v)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:])
def test_only_what_is_needed_is_saved_and_computed(needs):
    x, w, b = (t.requires_grad_(need) for t, need in zip(operands(), needs, strict=False))
    with saved_tensors() as saved:
        y = F.linear(x, w, b)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t, need in ((w, needs[0]), (x, needs[1])) if need}
    with recording() as launches:
        y.sum().backward()
    assert len(launches) == sum(needs)


def test_a_fused_relu_saves_one_bit_an_element():
    with saved_tensors() as saved:
        y = F.linear(randn(8, 4), randn(64, 4), randn(64, grad=True), activation="relu")
    assert [t.nbytes * 8 for t in saved] == [y.numel()]


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_the_result_may_be_changed_in_place_and_backward_repeated(activation):
    args = operands()
    y = fused(activation)(*args).mul_(2)
    first, second = (torch.autograd.grad(y.sum(), args, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.autograd.grad(2 * unfused(activation)(*args).sum(), args))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def block(x, w, b, r):
        return F.relu(F.silu(fused("gelu")(x, w, b, r) * 1, inplace=True))

    args = operands()
    checkpoint(block, *args, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([t.grad for t in args], torch.autograd.grad(block(*args).sum(), args), rtol=0, atol=0)
    assert all(t.grad.any() for t in args)


def test_inference_mode():
    args = operands()
    with torch.inference_mode():
        for _ in range(3):  # run, record, replay
            torch.testing.assert_close(F.relu(fused("gelu")(*args), inplace=True), unfused("gelu")(*args).relu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["relu", "softplus", "squared_relu"])
@pytest.mark.parametrize("lower_residual", [False, True])
def test_autocast_gives_the_unfused_dtypes(dtype, activation, lower_residual):
    args = operands()
    args[3] = args[3].to(dtype) if lower_residual else args[3]
    with torch.autocast(DEVICE, dtype), recording() as launches:
        ours, theirs = results(fused(activation), args), results(unfused(activation), args)
    assert launches[0].tensors[0].dtype == dtype
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_changing_batch_sizes(backend):
    def block(x, w, b, r):
        y = F.leaky_relu(fused("gelu")(x, w, b, r), 0.2) + F.linear(x, w, activation="relu", residual=b)
        return F.gated(F.glu(F.elu(y * 2, inplace=True)), F.tanh(y[:, :3]))

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    with pinned("zero_rows", scan=True):
        for rows in (5, 9, 12) if backend == "aot_eager" else (5,):
            args = operands(rows=rows)
            with recording() as launches, torch.compiler.set_stance("fail_on_recompile" if rows == 12 else "default"):
                found = results(compiled, args)
            assert {"pointer_matmul", "compact", "activate_backward", "gated_backward"} <= set(names(launches))
            torch.testing.assert_close(found, results(block, args))


def test_compile_with_one_tensor_passed_twice():
    def block(x, w):
        return F.gated(*[F.linear(x, w, residual=x)] * 2) + F.linear(w, w)[0] + F.gated(x, x.double())

    args = randn(5, 4, grad=True), randn(4, 4, grad=True)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, args), results(block, args))


def test_compile_with_a_saved_tensor_overwritten_later():
    def block(x, w, overwrite):
        hidden = x * 2
        y = F.linear(F.gated(hidden, x, "gelu"), w, activation="tanh")
        return (y.mul_(3) + hidden.mul_(3)) if overwrite else y * 3 + hidden * 3

    args = randn(5, 4, grad=True), randn(4, 4, grad=True)
    compiled = torch.compile(lambda *args: block(*args, True), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, args), results(lambda *args: block(*args, False), args))


def test_level_1_breaks_a_compiled_graph():
    x = randn(*[1] * 8, 5)
    compiled = torch.compile(lambda x: F.relu(tilewise.kernels.activate(x + 1, "relu")) + 1, backend="eager")
    torch.testing.assert_close(compiled(x), (x + 1).relu() + 1)


def test_cuda_autocast_casts_a_weight_once():
    torch.set_autocast_enabled("cuda", True)  # the context manager would want a real GPU
    try:
        with FakeTensorMode():
            weight = torch.empty(4, 4, device="cuda", requires_grad=True)
            first, second = (autocast.cast(torch.float16, weight)[0] for _ in range(2))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.clear_autocast_cache()
    assert first.dtype == torch.float16
    assert first._base is second._base is not None


def test_transforms_and_other_tensors_run_the_reference():
    x, w, b, r = (t.detach() for t in operands())
    with recording() as launches:
        per_row = torch.func.vmap(torch.func.grad(lambda x, r: fused("silu")(x, w, b, r).sum()))(x, r)
        assert F.linear(x.to("meta"), w.to("meta"), activation="relu").shape == (5, 6)
        assert F.relu(torch.tensor([-1, 2], device=DEVICE)).tolist() == [0, 2]
        assert torch.equal(F.relu(torch.complex(x, x).conj().imag), (-x).relu())
        assert F.linear(x.cfloat(), w.cfloat()).dtype == torch.complex64
    assert not launches
    torch.testing.assert_close(per_row, torch.func.grad(lambda x: unfused("silu")(x, w, b, r).sum())(x))


@pytest.mark.parametrize("spoil", [lambda x: x, lambda x: x[1:], lambda x: (x * 1).chunk(2)[0]])
def test_forbidden_in_place_writes_change_nothing(spoil):
    x = spoil(randn(4, 3, grad=True))
    before = x.clone()
    with pytest.raises(RuntimeError, match=r"in-?place"):
        F.relu(x, inplace=True)
    assert torch.equal(x, before)


@needs_gpu
def test_a_cuda_graph_follows_new_values_and_zero_rows():
    x, w, dy = randn(4096, 768, grad=True), randn(768, 768, grad=True), randn(4096, 768)

    def step():
        return torch.autograd.grad(F.linear(x, w, activation="gelu"), (x, w), dy)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    dy[::2] = 0
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
