"""Lazy zeros and ones in eager code: what stays free, and that all else behaves as with dense tensors."""

import copy
import io
import math
import pickle
import random
from contextlib import contextmanager

import pytest
import torch

import tilewise
from helpers import DEVICE, Operators, names, needs_interpreter, randn
from programs import Dense, LazyFunctions, LazyOperators, random_program
from tilewise import is_one, is_zero, materialize
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F

BOTH = pytest.mark.parametrize("n", [LazyOperators, LazyFunctions])


def zeros(*size, **options):
    return tilewise.zeros(*size, device=DEVICE, **options)


def ones(*size, **options):
    return tilewise.ones(*size, device=DEVICE, **options)


class Work(Operators):
    """What reaches the device, once lazy tensors have had their say."""

    def __init__(self):
        super().__init__()
        self.writes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if func.__name__.startswith(("copy_", "fill_", "zero_", "full")):
            self.writes.append(func.overloadpacket.__name__)
        if "meta" in str((kwargs or {}).get("device")):
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def free():
    """Fails if the block allocates, writes or launches anything."""
    with Work() as work, recording() as launches:
        yield
    assert not (work.allocated or work.writes or work.computing or launches)


@pytest.mark.parametrize("name", ["zeros", "ones"])
def test_factories_take_pytorchs_arguments(name):
    image = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    calls = [
        (name, (2, 3), {"device": DEVICE}),
        (name, ([2, 0],), {"dtype": torch.int8}),
        (name, (), {"size": (), "requires_grad": True}),
        (name, (3,), {"dtype": torch.complex64}),
        (f"{name}_like", (image,), {}),
        (f"{name}_like", (image[:, :, ::2],), {"dtype": torch.bool}),
        (f"{name}_like", (image,), {"memory_format": torch.contiguous_format, "requires_grad": True, "device": "cpu"}),
    ]
    for function, args, options in calls:
        with free():
            lazy = getattr(tilewise, function)(*args, **options)
        dense = getattr(torch, function)(*args, **options)
        assert (is_zero(lazy), is_one(lazy), lazy.requires_grad) == (
            name == "zeros",
            name == "ones",
            dense.requires_grad,
        )
        torch.testing.assert_close(materialize(lazy), dense, check_stride=True)
    assert not is_zero(torch.zeros(1)) and not is_one(1) and materialize(image) is image


def test_size_is_no_object():
    huge = zeros(2**24, 2**24)
    assert is_one(huge.T[5] * 3 + ones(2**24, 1))


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="negative"):
        zeros(-1)
    with pytest.raises(RuntimeError, match="floating point"):
        ones(2, dtype=torch.int32, requires_grad=True)
    with pytest.raises(TypeError):
        tilewise.zeros_like([1, 2])
    with pytest.raises(TypeError):
        tilewise.ones_like(randn(2), shape=3)
    with pytest.raises(TypeError, match="expected a Tensor"):
        materialize(0)


@BOTH
def test_what_stays_lazy_broadcasts_and_promotes(n):
    x, z, o = randn(3, 1, dtype=torch.float16), zeros(4, dtype=torch.float64), ones(2, 1, 1, dtype=torch.int32)
    cases = [("multiply", z, x, 0), ("multiply", x, z, 0), ("multiply", z, 2.5, 0), ("multiply", o, z, 0)]
    cases += [("add", z, z, 0), ("add", z, o, 1), ("add", o, z, 1), ("multiply", o, o, 1), ("add", o, 0.0, 1)]
    for op, a, b, value in cases:
        with free():
            y = getattr(n, op)(a, b)
        assert is_one(y) if value else is_zero(y)
        dense = [materialize(t.clone()) if isinstance(t, torch.Tensor) else t for t in (a, b)]
        torch.testing.assert_close(materialize(y), getattr(torch, op)(*dense), check_stride=True)
    assert is_zero(z) and is_one(o)


@BOTH
def test_an_identity_is_one_copy_and_no_alias(n):
    x, z, o = randn(3, 4), zeros(4), ones(3, 4)
    for op, a, b in ((n.add, x, z), (n.add, z, x), (n.multiply, x, o), (n.multiply, o, x)):
        with Work() as work, recording() as launches:
            y = op(a, b)
        assert (work.allocated, work.writes, launches) == ([x.nbytes], ["copy_"], [])
        assert type(y) is torch.Tensor and torch.equal(y, x) and not torch.equal(y.add_(1), x)
    assert is_zero(z) and is_one(o)


def test_identities_in_place_launch_nothing():
    x, z, o = randn(3, 4), zeros(3, 4), ones(4)
    with free():
        x += z
        x *= o
        z *= x
        z += z
        o *= o
    assert is_zero(z) and is_one(o)


@needs_interpreter
@BOTH
def test_adding_one_reads_only_the_other_operand(n):
    x, o = randn(3, 4), ones(3, 4)
    with Work() as work, recording() as launches:
        y = n.add(o, x)
    assert [launch.work.bytes_loaded for launch in launches] == work.allocated == [x.nbytes]
    assert is_one(o) and torch.equal(y, x + 1)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.complex64])
def test_every_mix_of_operands(n, dtype):
    x = randn(2, 3).gt(0).to(dtype)

    def results(n):
        terms = [x, x.flip(0).T.contiguous().T, 300, 0.5, True]
        terms += [n.zeros(3, dtype=dtype, device=DEVICE), n.ones(2, 1, dtype=dtype, device=DEVICE)]
        terms += [n.zeros((), dtype=torch.float64, device=DEVICE), n.ones_like(x, dtype=torch.float32)]
        pairs = [pair for lazy in terms[5:] for other in terms for pair in ((lazy, other), (other, lazy))]
        return [y for a, b in pairs for y in (n.add(a, b), n.add(a, b, alpha=3), n.multiply(a, b))]

    torch.testing.assert_close(list(map(materialize, results(n))), results(Dense), check_stride=True)


@BOTH
def test_zero_is_structural_and_the_number_zero_is_not(n):
    x = torch.tensor([math.inf, math.nan, 1], device=DEVICE)
    assert n.multiply(x, zeros(3)).tolist() == n.multiply(zeros(3), math.inf).tolist() == [0, 0, 0]
    assert x.clone().mul_(zeros(3)).tolist() == [0, 0, 0]
    assert n.multiply(x, n.multiply(ones(3), 0)).isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + zeros(5),
        lambda x: x[0].add_(zeros(3, 4)),
        lambda x: x.int().mul_(ones(4)),
        lambda x: x[0].expand(3, 4).add_(zeros(4)),
        lambda x: x.requires_grad_().add_(zeros(4)),
        lambda x: x * tilewise.ones(4, device="meta"),
        lambda x: torch.add(x.int(), zeros(4, dtype=torch.int32), alpha=0.5),
        lambda x: zeros(4).view(5),
    ],
)
def test_what_pytorch_refuses_is_refused(call):
    with pytest.raises(RuntimeError):
        call(randn(3, 4))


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


def test_printing():
    for options in ({}, {"requires_grad": True}, {"dtype": torch.int8}):
        assert repr(ones(2, **options)) == repr(torch.ones(2, device=DEVICE, **options))
    assert f"{ones(()):.2f}" == "1.00"


def test_memory_that_pytorch_takes_unannounced_is_an_error():
    x = randn(3)
    x.data = zeros(3)
    with pytest.raises(RuntimeError, match=r"tilewise\.materialize"):
        x + 1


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


def with_shapes(function, *shapes):
    return function, shapes


FUNCTIONS = {
    "add": with_shapes(tilewise.add, (3, 4), (4,)),
    "multiply": with_shapes(tilewise.multiply, (3, 4), (4,)),
    "linear": with_shapes(lambda x, w, b: F.linear(x, w, b, activation="gelu", residual=x), (3, 4), (4, 4), (4,)),
    "relu": with_shapes(F.relu, (3, 4)),
    "gated": with_shapes(F.gated, (3, 4), (3, 4)),
    "glu": with_shapes(F.glu, (3, 4)),
    "mlp": with_shapes(lambda x, w, v: F.mlp(x, [(w, None, "gelu"), (v, None, None)]), (3, 4), (5, 4), (2, 5)),
    "conv": with_shapes(lambda x, w, b: F.conv1d(x, w, b, activation="silu"), (1, 2, 5), (3, 2, 2), (3,)),
    "layer_norm": with_shapes(lambda x, w, b: F.layer_norm(x, (4,), w, b), (3, 4), (4,), (4,)),
    "max_pool": with_shapes(lambda x: F.max_pool2d(x, 2), (1, 2, 4, 4)),
    "softmax": with_shapes(lambda x: F.softmax(x, -1), (3, 4)),
    "cross_entropy": with_shapes(lambda x: F.cross_entropy(x, torch.arange(3, device=DEVICE)), (3, 4)),
    "dropout": with_shapes(F.dropout, (3, 4)),
}
EACH_FUNCTION = pytest.mark.parametrize(("function", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)


class Detach(torch.autograd.Function):
    """Passes back no gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: None)


@EACH_FUNCTION
def test_functions_take_zero_one_and_absent_gradients(function, shapes):
    leaves = [randn(*shape, grad=True) for shape in shapes]
    y = function(*leaves)

    def gradients(y, dy):
        return torch.autograd.grad(y, leaves, dy, retain_graph=True, allow_unused=True)

    z, o, cut = tilewise.zeros_like(y), tilewise.ones_like(y), Detach.apply(y)
    with free():
        assert all(map(is_zero, gradients(y, z)))
        assert all(grad is None for grad in gradients(cut, o))
    torch.testing.assert_close(gradients(y, o), gradients(y, torch.ones_like(y)))
    with recording() as launches:
        y.backward(z)
    assert is_zero(z) and is_one(o) and not launches
    assert all(type(x.grad) is torch.Tensor and torch.equal(x.grad, torch.zeros_like(x)) for x in leaves)


@EACH_FUNCTION
def test_lazy_operands_run_on_the_kernels(function, shapes):
    def run(library):
        torch.manual_seed(0)
        leaves = [library.ones(shape, device=DEVICE, requires_grad=True) for shape in shapes]
        with recording() as launches:
            y = function(*leaves)
        return [materialize(x) for x in (y, *torch.autograd.grad(y, leaves, torch.randn_like(y)))], names(launches)

    (found, ran), (expected, dense_ran) = run(tilewise), run(torch)
    torch.testing.assert_close(found, expected)
    assert ran == ([] if function is tilewise.multiply else dense_ran)


def test_a_zero_residual_gets_no_memory():
    x, weight, z = randn(3, 4), randn(5, 4), zeros(3, 5)
    assert torch.equal(F.linear(x, weight, residual=z), F.linear(x, weight)) and is_zero(z)


@BOTH
def test_a_branch_times_zero_launches_nothing_in_backward(n):
    x, weight, gate = randn(3, 4, grad=True), randn(4, 4, grad=True), zeros(2, 3, 4, dtype=torch.float64)
    loss = n.multiply(F.linear(F.linear(x, weight, activation="gelu"), weight), gate).sum()
    with Work() as work, recording() as launches:
        loss.backward()
    assert not launches and not work.computing and is_zero(gate)
    assert not weight.grad.any() and not x.grad.any()


def test_a_zero_gradient_can_be_differentiated():
    """The usual way to a Jacobian-vector product."""
    x, weight, tangent = randn(3, 4, grad=True), randn(5, 4), randn(3, 4)
    dy = zeros(3, 5, requires_grad=True)
    (dx,) = torch.autograd.grad(F.linear(x, weight), x, dy, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dx, dy, tangent)[0], tangent @ weight.T)


def test_beside_torch_compile():
    def function(x, other):
        return (x + tilewise.zeros_like(x) + other).sin()

    compiled, x = torch.compile(function, backend="aot_eager"), randn(3, grad=True)
    torch.testing.assert_close(compiled(x, ones(3)), (x + 1).sin())
    compiled(x, torch.zeros_like(x)).backward(ones(3))
    torch.testing.assert_close(x.grad, x.cos())
