"""`tilewise.lazy_init` gives the function's own results, without the work of its zeros and ones."""

import copy
import inspect
import io
import math
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tilewise
from helpers import DEVICE, Operators, names, randn, saved_tensors
from programs import Dense, random_program
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


def zeros(*size, **options):
    return torch.zeros(*size, device=DEVICE, **options)


def ones(*size, **options):
    return torch.ones(*size, device=DEVICE, **options)


def observe(function, inputs, late):
    """All that a caller can see: results and inputs after a write to each result, strides, and gradients.

    The writes come before the backward pass, or if `late` after it.
    """
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    args = [x.clone() for x in leaves]
    results = tree_leaves(function(*args))
    for i, y in enumerate(results):
        if not late:
            y.add_(i + 1)
    loss = sum((y * (i + 1)).sum() for i, y in enumerate((*results, *args)) if y.requires_grad)
    wanted = [x for x in leaves if x.requires_grad]
    grads = torch.autograd.grad(loss, wanted) if wanted else ()
    for i, y in enumerate(results):
        if late:
            y.detach().add_(i + 1)
    strides = [[stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1] for y in results]
    assert all(type(y) is torch.Tensor for y in (*results, *grads))
    return [x.detach() for x in (*results, *args)], grads, strides


def check(function, *inputs, transformed=None, late=False):
    found = observe(transformed or tilewise.lazy_init(function), inputs, late)
    torch.testing.assert_close(found, observe(function, inputs, late))


def work(function, *inputs):
    """What a second call and its backward pass do: (PyTorch's operators, our kernels, bytes of each allocation)."""
    transformed = tilewise.lazy_init(function)
    dy = torch.randn_like(transformed(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    with Operators() as operators, recording() as launches:
        y = transformed(*inputs)
        if leaves:
            torch.autograd.grad(y, leaves, dy)
    return operators.computing, names(launches), operators.allocated


def chain(x):
    for _ in range(4):
        x = (x + torch.zeros_like(x)) * ones(x.shape[-1])
    return x


@pytest.mark.parametrize("grad", [False, True])
def test_a_chain_is_one_copy_each_way(grad):
    x = randn(6, 8, grad=grad)
    assert work(chain, x) == ([], [], [x.nbytes] * (1 + grad))


def test_inside_the_function_there_is_no_copy():
    x = randn(6, 8, grad=True)
    assert work(lambda x: chain(chain(x).sin()), x) == (["sin", "cos", "mul"], [], [x.nbytes] * 3)


def test_a_broadcast_is_not_written_out():
    x, bias = randn(6, 8), randn(8)
    assert work(lambda x, bias: x * (bias + zeros(6, 8)), x, bias) == (["mul"], [], [x.nbytes])


def test_constants_are_not_saved_for_backward():
    x = randn(6, 8, grad=True)
    transformed = tilewise.lazy_init(lambda x: torch.where(ones(6, 8, dtype=torch.bool), x * ones(6, 8), 0))
    with saved_tensors() as saved:
        y = transformed(x)
    assert not saved
    assert torch.equal(torch.autograd.grad(y, x, x)[0], x)


def test_adding_a_one_reads_only_the_other_operand():
    x = randn(6, 8)
    assert work(lambda x: torch.ones_like(x) + x, x) == ([], ["add"], [x.nbytes])


def test_our_own_add_and_multiply_are_rewritten_too():
    def function(x, gate):
        y = tilewise.multiply(tilewise.add(x, tilewise.zeros_like(x)), tilewise.ones_like(x))
        return tilewise.add(y, tilewise.multiply(gate, torch.ones_like(x)))

    inputs = randn(6, 8, grad=True), randn(8, grad=True)
    assert work(function, *inputs)[:2] == (["add", "sum_to"], ["add", "sum_to"])
    check(function, *inputs)


@pytest.mark.parametrize("linear", [F.linear, torch.nn.functional.linear])
def test_a_branch_times_zero_never_runs_and_its_weight_gets_zeros(linear):
    def function(x, weight):
        return x + F.gelu(linear(x, weight)) * torch.zeros_like(x)

    x, weight = randn(6, 8, grad=True), randn(8, 8, grad=True)
    assert work(function, x, weight)[:2] == ([], [])
    check(function, x, weight)


def test_zero_is_structural_and_the_number_zero_is_not():
    x = torch.tensor([math.inf, math.nan, 1], device=DEVICE)
    lazy, number = tilewise.lazy_init(lambda x: (x * torch.zeros_like(x), x * (ones(3) * 0)))(x)
    assert lazy.tolist() == [0, 0, 0] and number.isnan().tolist() == [True, True, False]


def twice(x):
    y = x.sin()
    return y + zeros(4), y * ones(4), y, x + zeros(4), (x + zeros(4))[1], zeros(2), zeros(2)


def writes_its_input(x):
    y = x + zeros(4)
    z = (x * ones(4)).sin()
    x.mul_(2)
    return y, z


def swaps_its_inputs(x, other):
    kept = x + zeros(4)
    x.copy_(other + zeros(4))
    other.copy_(kept)
    return kept.sum()


def writes_its_constants(x):
    z, o = zeros(3, 4), torch.ones_like(x)
    row = z[1]
    row += x[0]
    o[:] = x
    x += zeros(4)
    return z * x, o.mul_(3), z + 1


CASES = {
    "results that would be one tensor": twice,
    "a write to the input": writes_its_input,
    "writes to constants": writes_its_constants,
    "a result that backward needs": lambda x: x.tanh() * ones(4),
    "a result that would be a view": lambda x: x.sin().view(2, 6) + zeros(6),
    "a result that would be a slice": lambda x: x.sin()[1:] + zeros(4),
    "a change of layout before a view": lambda x: (zeros(4, 3) + x.T).view(-1).sin(),
    "storage addressed directly": lambda x: (x[1:] + zeros(4)).as_strided((2,), (1,), 1).sin(),
    "promotion": lambda x: (x.bfloat16() + zeros(4), x.int() * ones(()), x + ones(2, 1, 4, dtype=torch.float64)),
    "alpha": lambda x: (
        torch.add(zeros(4), x, alpha=3),
        torch.add(x, ones(4), alpha=-2),
        ones(2) + ones(2),
        3 * ones(2),
    ),
    "checkpointing": lambda x: torch.utils.checkpoint.checkpoint(
        lambda x: chain(x.sin()).cos(), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_nothing_can_tell(function, grad):
    check(function, randn(3, 4, grad=grad))


def test_inputs_that_are_swapped():
    check(swaps_its_inputs, randn(3, 4), randn(3, 4))


def test_an_input_that_is_written_and_then_saved():
    check(lambda x, w: x.add_(zeros(4)) * w, randn(3, 4), randn(4, grad=True))


def test_adding_zero_to_an_input_in_place_is_free():
    assert work(lambda x: x.add_(zeros(4)), randn(3, 4)) == ([], [], [])


def test_a_later_write_to_an_input_that_backward_reads_is_an_error():
    x = randn(3, 4, grad=True).clone()
    y = tilewise.lazy_init(lambda x: (x + zeros(4)).sin())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_equal_their_dense_twins(seed):
    program = random_program(random.Random(seed), length=14, traceable=True)
    check(lambda *xs: program.run(Dense, xs)[seed % 2 :: 2], *program.inputs(grad=seed % 3 > 0), late=True)


def test_changing_sizes_need_few_graphs():
    def function(x, w):
        state = zeros(2 * x.shape[0], x.shape[1])[::2] + x * torch.ones_like(x)
        return (state @ w + ones(state.shape[0], 1)).sin(), zeros(x.shape[0] + 1, 3), chain(x)

    transformed = tilewise.lazy_init(function)
    for rows in range(2, 14):
        check(function, randn(rows, 4, grad=True), randn(4, 5, grad=True), transformed=transformed)
    inputs = randn(20, 4, grad=True), randn(4, 5, grad=True)
    with Operators() as operators:
        transformed(*inputs)
    assert operators.computing == ["mm", "sin"]


def test_nested_arguments_and_results():
    def function(batch: dict, *, scale: float = 2.0) -> dict:
        """Says what it does."""
        a, (b,) = batch["pair"]
        return {"sum": [a + zeros(4), (b * scale, None)], "name": batch["name"], "made": ones(2)}

    transformed = tilewise.lazy_init(function)
    assert inspect.signature(transformed) == inspect.signature(function) and transformed.__doc__ == function.__doc__
    for b, scale in ((randn(4), 3.0), (tilewise.ones(4, device=DEVICE), 0.5)):
        batch = {"pair": (randn(4), [b]), "name": "x"}
        found, expected = transformed(batch, scale=scale), function(batch, scale=scale)
        assert found.pop("name") == expected.pop("name") and type(found["made"]) is torch.Tensor
        torch.testing.assert_close(found, expected)


def test_functions_with_no_input_or_no_operation():
    x = randn(2)
    assert tilewise.lazy_init(lambda x: x)(x) is x
    assert tilewise.lazy_init(lambda: zeros(2) + ones(2))().tolist() == [1, 1]


def test_applying_it_twice_changes_nothing():
    once, module = tilewise.lazy_init(chain), tilewise.lazy_init(Cell())
    assert tilewise.lazy_init(once) is once and tilewise.lazy_init(module) is module
    x = randn(3, 4)
    assert work(lambda x: once(x).sin(), x) == (["sin"], [], [x.nbytes])


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = tilewise.nn.Linear(4, 4, device=DEVICE), torch.nn.BatchNorm1d(4, device=DEVICE)

    def forward(self, x, state=None):
        state = torch.zeros_like(x) if state is None else state
        return self.norm(self.linear(x + state))


def test_a_module_keeps_its_names_and_shares_its_state():
    original = Cell()
    twin, module = copy.deepcopy(original), tilewise.lazy_init(original)
    assert isinstance(module, Cell) and type(original) is Cell
    assert inspect.signature(module.forward) == inspect.signature(original.forward)
    x = randn(5, 4)
    for model in (twin, module):
        model(x).sin().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(original.state_dict(), twin.state_dict())
    assert not module.eval().training and not original.training

    file = io.BytesIO()
    torch.save(module, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(module), loaded):
        assert other.linear.weight is not module.linear.weight and tilewise.lazy_init(other) is other
    torch.testing.assert_close(loaded(x), twin.eval()(x))


HOOKS = {
    "forward": lambda module: module.norm.register_forward_hook(lambda module, args, y: y + 1),
    "pre": lambda module: module.linear.register_forward_pre_hook(lambda module, args: args[0].sin()),
    "outermost": lambda module: module.register_forward_hook(lambda module, args, y: y + 1),
    "global": lambda _: torch.nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_hook_may_come_and_go_between_calls(register):
    original, x = Cell().eval(), randn(5, 4)
    module = tilewise.lazy_init(original)
    before = module(x)
    with register(module):
        assert not torch.allclose(module(x), before)
        torch.testing.assert_close(module(x), original(x))
    torch.testing.assert_close(module(x), before)


DRAWS = {
    "dropout": torch.nn.functional.dropout,
    "our dropout": F.dropout,
    "one that nobody uses": lambda x: (torch.rand(3, device=DEVICE), torch.nn.functional.dropout(x))[1],
    "of a derived size": lambda x: torch.nn.functional.dropout(torch.cat([x, x]))[::2],
    "noise": lambda x: x + torch.randn_like(x),
    "one that depends on values": lambda x: torch.poisson(x.detach().abs() * 20) + x,
    "checkpointed": lambda x: torch.utils.checkpoint.checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_dropped_branch_draws_its_random_numbers(draw, grad):
    def function(x):
        return draw(x.sin()) * torch.zeros_like(x) + draw(x)

    def run(function, x):
        torch.manual_seed(1)
        return observe(function, [x], late=True), torch.rand(4, device=DEVICE)

    transformed = tilewise.lazy_init(function)
    for x in (randn(6, 8, grad=grad), randn(7, 8, grad=grad)):
        torch.testing.assert_close(run(transformed, x), run(function, x))


def test_dropout_does_not_keep_its_branch_alive():
    def function(x, w):
        return x + torch.nn.functional.dropout(x @ w) * torch.zeros_like(x)

    assert work(function, randn(3, 4, grad=True), randn(4, 4, grad=True))[:2] == (["native_dropout"], [])


def test_a_product_with_a_zero_is_its_bias():
    def function(x, weight, bias):
        state = torch.zeros_like(x)
        return torch.conv1d(state, weight, bias) + torch.nn.functional.linear(state, weight[..., 0], bias)

    inputs = randn(2, 4, 4), randn(4, 4, 1), randn(4)
    assert work(function, *inputs)[:2] == (["add"], [])
    check(function, *(x.requires_grad_() for x in inputs))


def test_retain_graph_and_autocast():
    x, w = randn(3, 4, grad=True), randn(4, 4, grad=True)

    def function(x, w):
        return chain((x @ w).sin())

    with torch.autocast(DEVICE, torch.bfloat16):
        y, expected = tilewise.lazy_init(function)(x, w), function(x, w)
    grads = [torch.autograd.grad(z.sum(), w, retain_graph=True) for z in (y, y, expected)]
    torch.testing.assert_close((y, grads[0], grads[1]), (expected, grads[2], grads[2]))


def test_a_graph_break_is_an_error():
    transformed = tilewise.lazy_init(lambda x: x + 1 if x.sum() > 0 else x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"lazy_init.*one graph"):
            transformed(randn(3))


def test_the_recompile_limit_is_an_error_and_each_function_has_its_own():
    def make():
        return tilewise.lazy_init(lambda x, name: x + len(name))

    x = randn(2)
    with torch._dynamo.config.patch(recompile_limit=1):
        first, second = make(), make()
        first(x, "a"), second(x, "bb")
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"lazy_init.*recompile limit"):
                first(x, "ccc")
        assert torch.equal(first(x, "a"), x + 1)


def test_a_second_derivative_is_an_error():
    x = randn(3, grad=True)
    y = tilewise.lazy_init(lambda x: (2 * x).sin() * 3)(x)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_running_untraced_is_an_error():
    transformed = tilewise.lazy_init(chain)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="did not trace"):
        transformed(randn(3))
    with pytest.raises(TypeError, match="a function or a module"):
        tilewise.lazy_init(3)
