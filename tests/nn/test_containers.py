"""Containers, their fusion, and the lazy linear layer."""

import copy
import pickle
from collections import OrderedDict
from functools import partial, reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint_sequential

import tilewise
from helpers import DEVICE, names, only_kernels, randn, saved_tensors
from tilewise import nn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


@pytest.fixture(autouse=True)
def _on_device():
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)
    yield
    torch.set_default_device(None)


def linear():
    return nn.Linear(8, 8)


def mlp(kind=nn.Sequential, library=nn):
    return kind(library.Linear(8, 32), library.GELU(), library.Linear(32, 8))


def launched(model, *shape):
    with recording() as launches:
        model(randn(*shape or (4, 8)))
    return names(launches)


def assert_fusion_changes_nothing(model, x):
    """A global hook makes every layer run on its own."""

    def run():
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        expected = run()
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)


def test_sequential_and_its_twin_exchange_their_state():
    ours, theirs, x = mlp(), mlp(torch.nn.Sequential, torch.nn), randn(4, 8)
    for source, target in ((ours, theirs), (mlp(torch.nn.Sequential, torch.nn), ours)):
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target(x), source(x))
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(other(x), ours(x))


def test_indexing_slicing_and_functions():
    model = nn.Sequential(OrderedDict(a=linear(), b=torch.sin, c=nn.Identity()))
    x = randn(4, 8)
    assert model[0] is model.a and type(model[:2]) is nn.Sequential and "sin" in repr(model)
    model.append(torch.cos)
    model[2] = torch.exp
    torch.testing.assert_close(model(x), model.a(x).sin().exp().cos())
    assert nn.Sequential(abs).insert(0, lambda pair: pair[1])((1, -2)) == 2


@pytest.mark.parametrize(("item", "message"), [(nn.ReLU, r"ReLU\(...\)"), ([nn.ReLU()], "unpack"), (3, "got int")])
def test_what_is_no_layer_raises(item, message):
    with pytest.raises(TypeError, match=message):
        nn.Sequential(item)


def test_joining_containers_keeps_fusion_and_sums():
    block, x = nn.Residual(torch.square), torch.tensor(3.0)
    assert block(x) == 12 and block[:](x) == 9 and (nn.Sequential(block) * 2)(x) == 156
    assert (nn.Sequential(torch.neg) + block)(x) == 6 and (block + nn.Sequential(torch.neg))(x) == -12
    model = nn.Sequential(linear()) + nn.Sequential(nn.ReLU())
    assert len(launched(2 * model)) == 2
    empty = nn.Sequential()
    empty += block
    assert empty(x) == 12 and nn.Sequential().extend(block)(x) == 12
    block[0] = torch.neg
    assert block(x) == 0 and block[0](x) == -3


@pytest.mark.parametrize(
    "take_apart",
    [
        lambda block: checkpoint_sequential(block, 1, torch.ones(1), use_reentrant=False),
        lambda block: torch.nn.Sequential().extend(block),
        lambda block: torch.nn.Sequential() + block,
        lambda block: nn.Sequential(*block),
    ],
)
def test_a_residual_does_not_pass_for_a_sequential(take_apart):
    with pytest.raises((TypeError, ValueError), match="Residual"):
        take_apart(nn.Residual(torch.square))


@pytest.mark.parametrize("activation", [nn.LeakyReLU(0.3, True), F.silu, tilewise.activations.tanh, nn.SquaredReLU()])
def test_an_activation_joins_the_layer_before_it(activation):
    model = nn.Sequential(linear(), nn.Identity(), activation)
    assert len(launched(model)) == 1 and model[0].activation is None and len(model) == 3
    assert_fusion_changes_nothing(model, randn(4, 8, grad=True))


def test_a_residual_mlp_is_two_launches_and_saves_one_hidden_tensor():
    model, x = nn.Sequential(mlp(nn.Residual), nn.ReLU()), randn(4, 8, grad=True)
    with only_kernels() as launches, saved_tensors() as saved:
        model(x)
    assert len(launches) == 2 and [t.shape for t in saved].count((4, 32)) == 1
    assert_fusion_changes_nothing(model, x)


def test_convolutions_and_norms_take_the_sum_and_the_activation():
    x = randn(2, 4, 5, grad=True)
    for last in (nn.Conv1d(4, 4, 3, padding=1), nn.ConvTranspose1d(4, 4, 1), nn.BatchNorm1d(4), nn.LayerNorm(5)):
        model = nn.Sequential(nn.Residual(last), nn.SiLU())
        assert launched(model, *x.shape) == launched(last, *x.shape)
        assert_fusion_changes_nothing(model, x)
    assert_fusion_changes_nothing(nn.Residual(nn.Conv1d(4, 4, 5)), x)


def test_dropout_separates_neighbours_only_while_it_drops():
    model = nn.Sequential(linear(), nn.Dropout(0.5), nn.ReLU())
    assert launched(model)[1:] == ["activate"] and len(launched(model.eval())) == 1


def test_lora_is_not_fused_across():
    from peft import LoraConfig, inject_adapter_in_model

    model, x = mlp(), randn(4, 8)
    plain = model(x)
    inject_adapter_in_model(LoraConfig(target_modules=["0"], init_lora_weights=False), model)
    torch.testing.assert_close(model(x), model[2](model[1](model[0](x))))
    assert not torch.allclose(model(x), plain)


def test_a_sum_that_broadcasts_the_result():
    x = randn(4, 8, grad=True)
    model = nn.Sequential(nn.Residual(linear(), nn.Tanh(), nn.Linear(8, 1)), nn.SiLU())
    assert model(x).shape == x.shape
    assert_fusion_changes_nothing(model, x)


LEAVES = [linear, linear, lambda: nn.Linear(8, 8, activation="silu"), nn.GELU, nn.Tanh, nn.Identity, lambda: torch.sin]


def by_hand(layer, x):
    """What a nesting of the leaves computes, in PyTorch's own code."""
    if isinstance(layer, nn.Activated):
        return torch.nn.functional.silu(by_hand(layer.layer, x))
    if isinstance(layer, nn.Residual):
        return x + by_hand(layer[:], x)
    if isinstance(layer, nn.Sequential):
        return reduce(lambda x, child: by_hand(child, x), layer, x)
    return getattr(torch.nn, type(layer).__name__, type(layer)).forward(layer, x)


@settings(max_examples=12)
@given(
    st.recursive(
        st.sampled_from(LEAVES).map(lambda make: make()),
        lambda layers: st.builds(
            lambda kind, items: kind(*items),
            st.sampled_from([nn.Sequential, nn.Residual]),
            st.lists(layers, min_size=2, max_size=4),
        ),
        max_leaves=6,
    )
)
def test_any_nesting_computes_what_its_layers_do(inner):
    model, x = nn.Sequential(linear(), inner, nn.SiLU()), randn(3, 8, grad=True)
    with recording() as launches:
        ours = model(x)
    results = [(y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])) for y in (ours, by_hand(model, x))]
    assert launches
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize(("index", "kind"), [*enumerate(HOOKS[:3]), (1, HOOKS[0]), (0, HOOKS[3])])
def test_hooks_see_what_they_would_in_pytorch(index, kind):
    ours, theirs, x, seen = mlp(), mlp(torch.nn.Sequential, torch.nn), randn(4, 8, grad=True), []
    theirs.load_state_dict(ours.state_dict())
    for model in (ours, theirs):
        with getattr(model[index], f"register_{kind}")(lambda _, *values: seen.append(values)):
            model(x).sum().backward()
    torch.testing.assert_close(*seen)
    assert len(launched(ours)) == 2


def test_nothing_fuses_across_other_code():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Decorated(nn.Linear):
        forward = torch.no_grad()(nn.Linear.forward)

    class PatchedLater(nn.Linear):
        pass

    PatchedLater.forward = lambda self, x: 2 * nn.Linear.forward(self, x)
    patched, parametrised, compiled = linear(), linear(), linear()
    patched.forward = lambda x: 2 * nn.Linear.forward(patched, x)
    compiled._compiled_call_impl = lambda x: 2 * compiled.forward(x)
    parametrize.register_parametrization(parametrised, "weight", torch.nn.Tanh())
    x = randn(4, 8)
    for layer in (Doubled(8, 8), Decorated(8, 8), PatchedLater(8, 8), patched, compiled, parametrised):
        model = nn.Sequential(layer, nn.Sigmoid())
        assert len(launched(model)) == 2
        torch.testing.assert_close(model(x), layer(x).sigmoid())


def test_a_subclass_keeps_its_fused_method_alone_and_between_linear_layers():
    class Halved(nn.Linear):
        def fused(self, x, activation, residual):
            return super().fused(x / 2, activation, residual)

    layer, x = Halved(8, 8), randn(4, 8, grad=True)
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x / 2, layer.weight, layer.bias))
    assert_fusion_changes_nothing(nn.Sequential(linear(), nn.GELU(), layer, nn.GELU(), linear()), x)


def hooked():
    layer = nn.ReLU()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].relu_())
    return layer


@pytest.mark.parametrize(
    "first",
    [
        nn.ReLU(True),
        torch.nn.Sequential(nn.Identity(), torch.nn.ReLU(True)),
        partial(F.relu, inplace=True),
        torch.relu_,
        nn.Sequential(lambda x: x[:], torch.relu_),
        hooked(),
    ],
)
def test_a_residual_adds_its_input_as_it_was_before_an_in_place_layer(first):
    layer, x = linear(), randn(4, 8)
    torch.testing.assert_close(nn.Residual(first, layer)(x.clone()), x + layer(x.relu()))


@nn.sequential
class Classifier(nn.Module):
    def __init__(self):
        super(Classifier, self).__init__()  # noqa: UP008 - the old form must work too
        self.flatten = nn.Flatten()
        self.body = []
        self.squash = torch.sin
        self.head = nn.Linear(8, 6)
        self.unflatten = nn.Unflatten(1, [2, 3])
        self.body += [linear(), nn.ReLU()]


def test_the_decorator_follows_the_order_of_assignment():
    model, x = Classifier(), randn(4, 2, 4)
    expected = model.head(model.body[0](x.flatten(1)).relu().sin()).view(4, 2, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected)
    assert len(launched(model, 4, 2, 4)) == 2


def test_the_decorator_skips_no_list_but_the_one_that_a_sequential_was_made_from():
    @nn.sequential
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = linear()
            self.functions = [torch.sin, [torch.exp]]
            self.again = [self.first]
            self.layers = [linear(), torch.cos]
            self.net = nn.Sequential(*self.layers)

    model, x = Model(), randn(4, 8)
    torch.testing.assert_close(model(x), model.net(model.first(model.first(x).sin().exp())))


@nn.sequential
class Steps(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


class Scale:
    def __call__(self, x):
        return 3 * x


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: [step], lambda step: (step,), lambda s: {"a": s}])
@pytest.mark.parametrize("step", [torch.Tensor.tanh, torch.ops.aten.sin, Scale(), Scale().__call__])
def test_the_decorator_runs_any_callable(step, wrap):
    x = randn(3)
    torch.testing.assert_close(Steps(kind=nn.ReLU, double=wrap(step), last=torch.exp)(x), step(x).exp())


def test_the_decorator_runs_a_list_whose_layer_is_in_an_earlier_sequential():
    shared, x = linear(), randn(4, 8)
    model = Steps(net=nn.Sequential(shared), again=[shared, torch.sin])
    torch.testing.assert_close(model(x), shared(shared(x)).sin())
    functions = [torch.sin, F.gelu]
    torch.testing.assert_close(Steps(functions=functions, net=nn.Sequential(*functions))(x), F.gelu(x.sin()))


def doubling():
    layer = nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2)
    return layer


@nn.sequential
class Listed(nn.Module):
    """A list and the Sequential that is made from it, and then some change to them."""

    def __init__(self, change=lambda model: None):
        super().__init__()
        self.layers = [doubling(), F.relu]
        self.net = nn.Sequential(*self.layers)
        change(self)


def filled_later(model):
    model.net = nn.Sequential()
    model.net.extend(model.layers)


def both_grow(model):
    model.layers.append(doubling())
    model.net.append(model.layers[-1])


def list_replaced(model):
    model.layers = [doubling()]


def list_deleted(model):
    del model.layers


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    ("change", "factor"), [(filled_later, 2), (both_grow, 4), (list_replaced, 4), (list_deleted, 2)]
)
def test_the_decorator_judges_a_list_by_what_it_ends_up_with(change, factor, is_built):
    model, x = Listed() if is_built else Listed(change), torch.ones(1, 1)
    if is_built:
        change(model)
    torch.compiler.reset()
    assert model(x) == torch.compile(model, fullgraph=True, backend="eager")(x) == copy.deepcopy(model)(x) == factor
    assert 2 ** len(model.state_dict()) == model(x) == factor


def test_the_decorator_runs_a_list_whose_sequential_was_replaced_in_init():
    assert Listed(lambda model: setattr(model, "net", nn.ReLU()))(torch.ones(1, 1)) == 2


def test_a_list_stays_out_when_a_tool_changes_or_wraps_its_sequential():
    model, x = Listed(), torch.ones(1, 1)
    model.net[0] = nn.Sequential(doubling(), doubling())
    assert list(model.state_dict()) == ["net.0.0.weight", "net.0.1.weight"] and model(x) == 4
    model.net = torch.nn.Sequential(model.net)
    assert pickle.loads(pickle.dumps(model))(x) == 4
    torch.compiler.reset()
    assert torch.compile(model, fullgraph=True, backend="eager")(x) == 4


def test_the_decorator_does_not_guess_whether_a_list_runs_twice():
    def grow(model):
        model.layers.append(doubling())

    layers, grown, replaced = [linear(), linear()], Listed(), Listed()
    grow(grown)
    replaced.net = copy.deepcopy(replaced.net)
    for attempt in (
        lambda: Steps(net=nn.Sequential(*layers), layers=layers),
        lambda: Steps(layers=layers, net=nn.Sequential(*layers, linear())),
        lambda: Steps(layers=layers, net=nn.Sequential(*layers[::-1])),
        lambda: Listed(grow),
        lambda: grown(torch.ones(1, 1)),
        lambda: replaced(torch.ones(1, 1)),
    ):
        with pytest.raises(TypeError, match="local variable"):
            attempt()


def test_the_decorator_follows_later_changes_but_runs_no_patch():
    model, x = Steps(later=[], last=torch.sin), randn(3)
    model.later.append(nn.ReLU())
    model.last = torch.Tensor.cos
    model._old_forward = model.forward
    model.forward = lambda x: -model._old_forward(x)
    model.to = lambda *_: model
    torch.testing.assert_close(model(x), -x.relu().cos())


def test_the_decorator_calls_a_module_list_that_has_a_forward():
    class Sum(torch.nn.ModuleList):
        def forward(self, x):
            return sum(layer(x) for layer in self)

    x = randn(3)
    torch.testing.assert_close(Steps(both=Sum([nn.ReLU(), nn.Tanh()]))(x), x.relu() + x.tanh())


def test_the_decorator_takes_a_torch_module_but_not_a_forward():
    @nn.sequential
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [linear(), nn.ReLU(), torch.sin, linear()]

    assert len(list(Plain().parameters())) == 4 and len(launched(Plain())) == 2
    with pytest.raises(TypeError, match="already has one"):
        nn.sequential(type("Own", (nn.Module,), {"forward": lambda self, x: x}))


def test_lazy_linear_takes_its_size_from_a_batch_or_a_checkpoint():
    model, loaded = (nn.Sequential(nn.LazyLinear(3, activation="relu"), nn.LazyLinear(2), nn.Tanh()) for _ in "12")
    x = randn(4, 5)
    y = model(x)
    assert type(model[0].layer) is nn.Linear and model[0].in_features == 5 and len(launched(model, 4, 5)) == 2
    loaded = copy.deepcopy(loaded)
    loaded.load_state_dict(model.state_dict())
    assert loaded[0].in_features == 5 and torch.equal(loaded(x), y)
    assert nn.LazyLinear(5)(x, residual=x).shape == (4, 5)


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose2d"])
def test_a_lazy_convolution_takes_its_channels_from_a_checkpoint(name):
    lazy = getattr(nn, f"Lazy{name}")(4, 3, groups=2)
    lazy.load_state_dict(getattr(nn, name)(6, 4, 3, groups=2).state_dict())
    assert lazy.in_channels == 6


@pytest.mark.parametrize("kind", [nn.Sequential, nn.Residual, lambda *layers: Steps(layers=layers)])
def test_fresh_lazy_layers_compile(kind):
    model, x = kind(nn.LazyLinear(3), nn.ReLU(), nn.LazyConv1d(2, 1, activation="tanh")), randn(2, 3)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_a_whole_model_compiles_to_one_graph():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = [mlp(nn.Residual), nn.Sequential(linear(), nn.LeakyReLU(0.2), torch.sin)]
            self.outputs = []

        def forward(self, x):
            self.outputs = []
            for block in self.blocks:
                x = block(x)
                self.outputs.append(x)
            return x * self.outputs[0]

    model = Model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (4, 7):
        x, results = randn(rows, 8, grad=True), []
        for function in (model, compiled):
            with recording() as launches:
                y = function(x)
                results.append((y, torch.autograd.grad(y.sum(), [x, *model.parameters()]), len(launches)))
        torch.testing.assert_close(*results)
