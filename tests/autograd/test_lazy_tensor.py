"""Beyond the rules, a lazy constant behaves as a dense tensor does."""

import copy
import io
import math
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewise
from helpers import DEVICE, needs_jit_trace, randn
from lazy_helpers import BOTH, Work, free, ones, zeros
from programs import Dense, LazyFunctions, random_program
from tilewise import is_one, is_zero, materialize
from tilewise.autograd.lazy import cell


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_stay_lazy_and_share_one_instantiation(mode):
    with mode():
        o = ones(4, 6)
        with free():
            views = [o.T, o[1], o.reshape(2, 12), o.expand(2, 4, 6), *o.split(3), o.detach(), o.contiguous(), o.data]
        assert all(map(is_one, views))
        with Work() as work:
            views[1].add_(2)
            views[0][0].mul_(5)
        assert work.allocated.count(o.nbytes) == 1 and not any(map(is_one, views))
        expected = torch.ones(4, 6, device=DEVICE)
        expected[1] += 2
        expected[:, 0] *= 5
        assert torch.equal(o, expected) and torch.equal(views[2], expected.view(2, 12))


def assigned(z):
    z[0, 1:] = 4
    z[torch.tensor([1])] += 2
    return z


def through_numpy(z):
    z.cpu().numpy()[0] = 7
    return z


def reloaded(z):
    file = io.BytesIO()
    torch.save({"whole": z, "row": z[0]}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    return loaded["row"].add_(1), loaded["whole"], z


def deep_copied(z):
    whole, row = copy.deepcopy([z, z[0]])
    return row.add_(1), whole, z


def given_data(z):
    z.data = torch.arange(3.0, device=DEVICE)
    return z * 2


USES = {
    "assignment": assigned,
    "unsqueeze_": lambda z: z.unsqueeze_(0).add_(2),
    "t_": lambda z: z.t_()[2],
    "resize_": lambda z: z.resize_(4),
    "out=": lambda z: (torch.sin(z + 1, out=z), z),
    "out= of ours": lambda z: (tilewise.add(z + 2, 1, out=z), z),
    "numpy": through_numpy,
    "tolist": lambda z: z.tolist(),
    "item": lambda z: (z[0, 0].item(), torch.tensor([z[0, 0], z[1, 1]])),
    "save": reloaded,
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "deepcopy": deep_copied,
    "data": given_data,
    "dlpack": lambda z: (torch.from_dlpack(z).add_(1), z),
    "bits": lambda z: z.view(torch.int32) + 0,
    "list argument": lambda z: torch.cat([z, z]),
    "foreach": lambda z: (torch._foreach_add_([z], 2), z)[1],
    "index": lambda z: torch.arange(4, device=DEVICE)[z.long()],
    "sums": lambda z: (z.sum(), z.sum(-1, keepdim=True), z.bool().sum(0), z[0, 0].sum(0)),
    "copy_": lambda z: torch.empty(4, 2, 3, device=DEVICE).copy_(z),
    "vmap": lambda z: torch.vmap(lambda row: (row + z[0]).cos() + z.exp())(z + 2),
}


@pytest.mark.parametrize("name", ["zeros", "ones"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_other_use_behaves_as_dense(use, name):
    found, expected = (use(getattr(library, name)(2, 3, device=DEVICE)) for library in (tilewise, torch))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_batch_norm_of_a_zero():
    assert not torch.nn.BatchNorm2d(3, device=DEVICE)(zeros(2, 3, 4, 4)).any()


def test_printing():
    for options in ({}, {"requires_grad": True}, {"dtype": torch.int8}):
        assert repr(ones(2, **options)) == repr(torch.ones(2, device=DEVICE, **options))
    assert f"{ones(()):.2f}" == "1.00"


def test_memory_that_pytorch_takes_unannounced_is_an_error():
    x = randn(3)
    x.data = zeros(3)
    with pytest.raises(RuntimeError, match=r"tilewise\.materialize"):
        x + 1


def test_the_profiler_records_the_shapes_of_constants_from_before_and_inside_it(capfd):
    x, before = randn(3, 4, grad=True), ones(5, 4)
    rows, saved, written = before[2:], x.sin() * ones(4), zeros(2)
    written.add_(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        inside = ones(3, 1)
        (x * inside + x * rows + saved).sum().backward()
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::mul"]
    assert shapes[0] == [[3, 4], [3, 1]] and [[3, 4], [3, 4]] in shapes and "Exception" not in capfd.readouterr().err
    assert all(map(is_one, (before, rows, inside))) and written.tolist() == [3, 3]
    torch.testing.assert_close(x.grad, 2 + x.cos())
    x.data = inside
    with pytest.raises(RuntimeError, match=r"tilewise\.materialize"):
        x + 1
    rows.zero_()
    assert before.sum(1).tolist() == [4, 4, 0, 0, 0]


def test_on_rocm_a_capture_is_asked_about_in_hips_own_library(monkeypatch):
    modes = []
    library = {"hipThreadExchangeStreamCaptureMode": lambda mode: modes.append(mode) or 0}
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "check_error", lambda status: None)
    monkeypatch.setattr(cell, "_get_hip_runtime_library", lambda: library)
    cell._call_runtime("ThreadExchangeStreamCaptureMode", 2)
    assert modes == [2]


def test_a_write_to_a_saved_constant_is_noticed():
    o = ones(3)
    y = randn(3, grad=True) * o
    o[0] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_optimisers_and_clipping(options):
    x = randn(4)

    def train(n):
        parameters = [torch.nn.Parameter(make(4, device=DEVICE)) for make in (n.zeros, n.ones, torch.ones)]
        shift, scale, unused = parameters
        optimizer = torch.optim.AdamW(parameters, 0.1, weight_decay=0.5, **options)
        for _ in range(2):
            optimizer.zero_grad()
            (n.multiply(x, scale) + shift + n.multiply(unused, n.zeros_like(x))).square().sum().backward()
            assert all(type(p.grad) is torch.Tensor for p in parameters)
            torch.nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
        return copy.deepcopy(parameters)

    found = train(LazyFunctions)
    torch.testing.assert_close(found, train(Dense))
    assert all(type(p) is torch.nn.Parameter for p in found) and (found[2] < 1).all()  # weight decay ran


@BOTH
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_equal_their_dense_twins(seed, n):
    program = random_program(random.Random(seed), length=20)
    inputs = program.inputs(grad=seed % 4 > 0)

    def observe(namespace):
        leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        args = [x.clone() for x in leaves]
        values = [*args, *program.run(namespace, args)]
        if leaves[0].requires_grad:
            sum((y * i).sum() for i, y in enumerate(values, 1) if y.requires_grad).backward()
            assert all(type(x.grad) is torch.Tensor for x in leaves)
        for i, y in enumerate(values):  # any alias shows now
            y.detach().add_(i)
        return [materialize(y.detach()) for y in values], [x.grad for x in leaves]

    torch.testing.assert_close(observe(n), observe(Dense), rtol=1e-5, atol=1e-4)


def test_beside_torch_compile():
    def function(x, other):
        return (x + tilewise.zeros_like(x) + other).sin()

    compiled, x = torch.compile(function, backend="aot_eager"), randn(3, grad=True)
    torch.testing.assert_close(compiled(x, ones(3)), (x + 1).sin())
    compiled(x, torch.zeros_like(x)).backward(ones(3))
    torch.testing.assert_close(x.grad, x.cos())


READS = {
    "repr": repr,
    "format": lambda z: f"{z[0, 0]:.1f}",
    "tolist": lambda z: z.tolist(),
    "numbers": lambda z: (z[0, 0].item(), bool(z[0, 0]), int(z[0, 0]), float(z[0, 0])),
    "save": lambda z: torch.save(z, io.BytesIO()),
    "deepcopy": lambda z: copy.deepcopy(z).add_(2),
    "an operator": lambda z: z.exp().add_(2),
    "a list": lambda z: torch.cat([z, z]),
    "beside a write": lambda z: randn(2, 3).sub_(z),
    "running statistics": lambda z: torch.nn.functional.batch_norm(randn(4, 3), z[0], z[1]),
    "a kernel's view": lambda z: (z.for_reading(), z.for_reading(any_strides=True)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_leaves_a_constant(read):
    z, o = zeros(2, 3), ones(2, 3)
    read(z), read(o)
    assert is_zero(z * math.inf) and is_one(o)
    o[0, 0] = 5
    assert not is_one(o) and (o * 2).sum() == 20


@pytest.mark.parametrize("any_strides", [False, True])
def test_a_kernels_view_is_known_to_autograd(any_strides):
    o = ones(3, 2, requires_grad=True)
    view = o.T.for_reading(any_strides)
    assert type(view) is torch.Tensor and view.stride() == ((0, 0) if any_strides else (1, 2))
    loss = view.square().sum()
    assert torch.equal(torch.autograd.grad(loss, o, retain_graph=True)[0], 2 * o) and is_one(o)
    o.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@torch.library.custom_op("test_lazy::undeclared_write", mutates_args=())
def undeclared_write(x: torch.Tensor) -> None:
    x.add_(2)


QUIET_WRITES = {
    "running statistics": lambda z: torch.nn.functional.batch_norm(randn(4, 3), z, z.clone(), training=True),
    "another library's operator": undeclared_write,
    "set_": lambda z: z.new_empty(0).set_(z).add_(2),
    "copy.copy": lambda z: copy.copy(z).add_(2),
    "another process": lambda z: pickle.loads(ForkingPickler.dumps(z)).add_(2),
    "a sparse tensor's values": lambda z: torch.sparse_coo_tensor([[0, 1, 2]], z)._values().add_(2),
}


@pytest.mark.parametrize("write", QUIET_WRITES.values(), ids=QUIET_WRITES)
def test_a_write_that_no_schema_declares_is_seen(write):
    device = DEVICE if write is QUIET_WRITES["running statistics"] else "cpu"
    found, expected = tilewise.zeros(3, device=device), torch.zeros(3, device=device)
    for z in (found, expected):
        torch.manual_seed(0)
        write(z)
    assert expected.any() and torch.equal(found * 2, expected * 2)


def test_threads_that_each_write_a_row():
    def write(z, row, barrier):
        barrier.wait()
        z[row] = row + 1

    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            z, barrier = zeros(8, 500_000), threading.Barrier(4)
            list(pool.map(write, [z] * 4, range(4), [barrier] * 4))
            assert z.amin(1).tolist() == z.amax(1).tolist() == [1, 2, 3, 4, 0, 0, 0, 0]


def test_a_fake_mode_does_not_leave_a_constant_fake_memory():
    o = ones(3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        o.exp()
    assert o.tolist() == [1, 1, 1]


TRACERS = {
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "fake make_fx": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    "fx": lambda function, x: torch.fx.symbolic_trace(function),
}
JIT = pytest.param("jit", marks=needs_jit_trace)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [JIT, "make_fx", "fake make_fx", "fx"])
def test_calls_of_a_traced_function_share_no_constant(trace):
    def function(x):
        return zeros(x.shape).add_(x), tilewise.ones_like(x).add_(x)

    traced = TRACERS[trace](function, randn(3))
    for x in (randn(3), randn(3)):
        torch.testing.assert_close(traced(x), (x, x + 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [JIT, "make_fx"])
def test_a_trace_sees_later_writes_to_a_constant_from_outside(trace):
    z, x = zeros(3), randn(3)
    traced = TRACERS[trace](lambda x: x + z, x)
    z.add_(2)
    assert torch.equal(traced(x), x + 2)


@needs_jit_trace
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_does_not_record_the_fill_of_a_constant_from_outside():
    o, x = ones(3), randn(3)
    assert torch.equal(torch.jit.trace(lambda x: x + materialize(o), x)(x), x + 1)
