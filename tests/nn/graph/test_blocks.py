"""A converted block fuses however it is written, and does all that its Python says."""

import copy
import gc
import inspect
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as TF

from blocks import Parts, assert_same, block, fusions, pair
from helpers import DEVICE, randn
from tilewise import convert, explain, nn
from tilewise.kernels.runtime import recording
from tilewise.nn.graph import capture, rules

SKIPS = True
SCALE = 1.0
LOG = []


def inputs_for(block):
    return [randn(3, 4) for _ in range(block.forward.__code__.co_argcount - 1)]


def looping(self, x):
    for layer in self.stack:
        x = TF.leaky_relu(layer(x), 0.3)
    return x


def body_first(self, x):
    out = self.a(x)
    out += self.b(x)
    return self.act(out)


def writing_to_the_input(self, x):
    x += self.a(2 * x)
    return self.act(x)


def writing_to_an_alias(self, x):
    out = x.view(-1, 4)
    out += self.a(2 * x)
    return out


def looking_up(self, x):
    extra = getattr(self, "extra", None)
    return self.helper(x) if extra is None else extra(x)


def scaled_by(factor, function):
    def forward(self, x, *, shift=1):
        return function(self.helper(x)) * factor + shift

    return forward


def unpacking(self, x):
    y, indices = torch.sort(self.helper(x))
    return x + self.b(y.gather(-1, indices))


def checking(self, x):
    torch._assert(x.dim() == 2, f"got {x.shape}")
    y = x + self.a(x)
    return y.clamp(-0.1, 0.1) if y.dtype == torch.float16 else y


def naming_the_result(self, x):
    y = self.b(self.helper(x))
    return y


FLOWS = {
    "skip": (lambda s, x: x + s.b(s.act(s.a(x))), ["Linear + Tanh + Linear + sum"]),
    "a named result": (naming_the_result, ["Linear + Tanh + Linear"]),
    "functions": (lambda s, x: s.b(TF.gelu(s.a(x), approximate="tanh")).relu(), ["Linear + gelu + Linear + relu"]),
    "a method": (lambda s, x: s.helper(x * s.scale).flatten(), ["Linear + Tanh"]),
    "getattr": (looking_up, ["Linear + Tanh"]),
    "a loop": (looping, ["Linear + leaky_relu + Linear + leaky_relu"]),
    "a comprehension": (lambda s, x: torch.cat([s.act(f(x)) for f in s.stack]), ["Linear + Tanh"] * 2),
    "two branches": (lambda s, x: s.helper(x) + s.b(x), ["Linear + Tanh", "Linear + sum"]),
    "an idle shortcut": (lambda s, x: s.a(x) + s.same(x), ["Linear + sum"]),
    "in place": (body_first, ["Linear + sum + Tanh"]),
    "gate": (lambda s, x: s.c(TF.silu(s.a(x)) * s.b(x)), ["Linear + Linear + silu + product + Linear"]),
    "a closure": (scaled_by(3.0, torch.sin), ["Linear + Tanh"]),
    "two inputs": (lambda s, x, y: s.act(y + s.a(x)), ["Linear + sum + Tanh"]),
    "an overwritten fork": (lambda s, x: s.a(s.relu_(x)) + s.b(x), ["Linear + sum"]),
    "an input handed on": (lambda s, x: torch.maximum(s.helper(x), x), ["Linear + Tanh"]),
    "a tuple": (unpacking, ["Linear + Tanh", "Linear + sum"]),
    "checks": (checking, ["Linear + sum"]),
    "idle dropout": (lambda s, x: x + TF.dropout(s.a(x), 0.5, not s.training), ["Linear + sum"]),
    "a shape": (lambda s, x: s.helper(x) if x.shape[0] == 3 else x, ["Linear + Tanh"]),
    "matmul": (lambda s, x: (x @ s.a.weight.T + s.a.bias).tanh(), ["matmul + tanh"]),
    "addmm": (lambda s, x: torch.addmm(s.a.bias, x, s.a.weight) + x, ["addmm + sum"]),
    "a norm's function": (lambda s, x: TF.layer_norm(x, (4,), s.a.bias).relu(), ["layer_norm + relu"]),
    "side by side": (lambda s, x: s.a(x) @ s.b(x).T @ s.c(x), ["Linear | Linear | Linear"]),
    "a value that is read again": (lambda s, x: (lambda y: y.tanh() - y)(s.a(x)), []),
    "a write to the input": (writing_to_the_input, []),
    "a write to an alias": (writing_to_an_alias, []),
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_users_block_fuses(name, runs_kernels):
    forward, expected = FLOWS[name]
    ours, theirs = pair(forward)
    assert_same(ours, theirs, *inputs_for(theirs))
    assert fusions(ours) == expected and not explain(ours).unfused
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def counting(self, x):
    self.calls += 1
    return self.helper(x)


def test_side_effects_happen_at_every_call(capsys, runs_kernels):
    def forward(self, x):
        self.calls += 1
        LOG.append(y := self.helper(x))
        print("called")
        return self.b(y) * random.random()

    (ours, theirs), x = pair(forward), randn(3, 4)
    LOG.clear()
    results = []
    for model in (ours, theirs):
        random.seed(0)
        results.append([model(x) for _ in range(capture.MOST_COMPILATIONS + 3)])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(LOG[: ours.calls], LOG[ours.calls :])
    assert ours.calls == theirs.calls == capsys.readouterr().out.count("called") / 2
    assert "what it reads keeps changing" in explain(ours).unfused[-1].note


def frozen(self, x):
    with torch.no_grad():
        y = self.a(x)
    return self.b(y.tanh()) + x


def lowered(self, x):
    with torch.autocast(DEVICE, torch.bfloat16):
        y = self.same(x) @ torch.eye(4, device=DEVICE)
    return self.a(y + x)


def overwriting_in_between(self, x):
    y = self.a(z := x.exp().detach())
    x.mul_(2)
    return y + x + z


def reading_what_was_overwritten(self, x):
    y = self.a(x)
    view = y.view(-1)
    return self.b(self.relu_(y)) + view[0]


@pytest.mark.parametrize("forward", [frozen, lowered, overwriting_in_between, reading_what_was_overwritten])
def test_nothing_moves_past_a_write_or_a_change_of_mode(forward, runs_kernels):
    assert_same(*pair(forward), randn(3, 4))


def test_a_graph_break_costs_only_the_fusion_across_it():
    def forward(self, x):
        y = self.helper(x)
        return self.b(y).relu() if y.sum() > 0 else self.c(y).relu()

    ours, theirs = pair(forward)
    for x in randn(4, 3, 4):
        assert_same(ours, theirs, x)
    assert fusions(ours) == ["Linear + Tanh", "Linear + relu"] and "y.sum() > 0" in explain(ours).unfused[0].note


def test_a_failing_rule_costs_only_its_fusion(monkeypatch):
    def broken(node):
        raise KeyError("no such thing")

    monkeypatch.setattr(rules, "_FUSIONS", [[broken], *rules._FUSIONS])
    ours, theirs = pair(lambda s, x: s.helper(x))
    assert_same(ours, theirs, randn(3, 4))
    assert fusions(ours) == ["Linear + Tanh"] and "the rule broken failed" in explain(ours).unfused[0].note


def test_each_model_runs_its_own_function():
    calls = []

    def my_swish(x):
        calls.append(x)
        return x * x.sigmoid()

    def forward(self, x):
        return self.b(self.extra(self.a(x)))

    cls = type(block(forward))
    for function in (TF.selu, my_swish):
        theirs = cls().to(DEVICE)
        theirs.extra = function
        ours = convert(copy.deepcopy(theirs))
        for _ in range(5):
            assert_same(ours, theirs, randn(3, 4))
    assert len(calls) == 10


def test_many_models_of_one_class_are_all_captured():
    cls = type(block(lambda s, x: s.helper(x) * s.scale))
    for scale in range(capture.MOST_COMPILATIONS + 2):
        model = convert(cls().to(DEVICE))
        model.scale = scale + 0.5
        model(randn(3, 4))
    assert fusions(model) == ["Linear + Tanh"]


def test_a_hook_may_store_an_activation(runs_kernels):
    def store(module, _, output):
        module.activation = output

    (ours, theirs), x = pair(FLOWS["skip"][0]), randn(3, 4)
    for model in (ours, theirs):
        model.a.register_forward_hook(store)
        for scale in (1, 2, 3):
            model(scale * x)
    torch.testing.assert_close(ours.a.activation, theirs.a.activation)


def test_a_torch_function_mode_sees_every_call():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is TF.linear else result

    (ours, theirs), x = pair(FLOWS["skip"][0]), randn(3, 4)
    chain = torch.nn.Sequential(theirs.a, theirs.act)
    for found, expected in ((ours, theirs), (convert(copy.deepcopy(chain)), chain)):
        found(x)
        with Doubling():
            results = found(x), expected(x)
        torch.testing.assert_close(*results)


def test_a_view_after_a_norm_finds_pytorch_s_strides(runs_kernels):
    layers = {"conv": torch.nn.Conv2d(4, 4, 3), "norm": torch.nn.GroupNorm(2, 4)}
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(*pair(lambda s, x: s.norm(s.conv(x)).view(len(x), -1), **layers), randn(2, 4, 5, 5))


def test_lengths_that_change_are_captured_twice():
    ours, theirs = pair(lambda s, x: (x + s.b(s.helper(s.norm(x)))).view(-1, 2 * x.shape[1]))
    for length in (3, 5, 5, 5, 5, 2, 7, 5, 6, 8, 9, 10, 11):
        assert_same(ours, theirs, randn(2, length, 4))
    assert fusions(ours) == ["Linear + Tanh + Linear + sum"] and not explain(ours).unfused


def test_a_flow_is_used_only_while_it_holds(monkeypatch):
    def forward(self, x, mask=None):
        y = self.same(self.a(x))
        if self.extra is not None:
            y = self.extra(y)
        if mask is not None:
            y = y * mask
        for layer in self.stack:
            y = layer(y)
        y = y * self.scale if self.training else self.act(y)
        return x + y if SKIPS else y

    ours, theirs = pair(forward)
    changes = [
        lambda block: setattr(block, "scale", 3),
        lambda block: block.eval(),
        lambda block: setattr(block, "extra", torch.nn.Softsign()),
        lambda block: setattr(block, "act", torch.nn.Sigmoid()),
        lambda block: block.stack.pop(0),
        lambda block: block.same.register_forward_hook(lambda _, __, y: -y),
        lambda block: monkeypatch.setitem(globals(), "SKIPS", False),
        lambda block: setattr(forward, "__code__", (lambda self, x, mask=None: self.b(x) * 2).__code__),
        lambda block: monkeypatch.setattr(type(theirs), "forward", counting),
    ]
    assert_same(ours, theirs, randn(3, 4), randn(3, 4))
    for change in changes:
        change(ours), change(theirs)
        assert_same(ours, theirs, randn(3, 4))
    assert ours.calls == 1


def scaled_if_asked(self, x, scales=False):
    return self.helper(x) * self.scale if scales else self.helper(x)


UNSEEN = {  # a forward, its `extra`, and a change to that
    "a numpy number": (lambda s, x: s.helper(x) * s.extra, np.float64(2), lambda _: np.float64(3)),
    "a list": (lambda s, x: TF.pad(s.helper(x), s.extra), [1, 0], lambda extra: extra.reverse() or extra),
    "an object": (lambda s, x: s.helper(x) if s.extra is None else s.b(x), {}, lambda _: None),
    "another path of a child": (
        lambda s, x: s.helper(s.extra(x, True)),
        block(scaled_if_asked),
        lambda extra: setattr(extra, "scale", 3.0) or extra,
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_no_replay_misses_a_change(name):
    forward, extra, change = UNSEEN[name]
    theirs, x = block(forward), randn(3, 4)
    theirs.extra = copy.deepcopy(extra)
    ours = convert(copy.deepcopy(theirs))
    for _ in range(3):
        ours(x)
    ours.extra, theirs.extra = change(ours.extra), change(theirs.extra)
    torch.testing.assert_close(ours(x), theirs(x))


def test_an_argument_s_attribute_is_read_at_every_call():
    ours, theirs = pair(lambda s, x, options: s.b(x) if options.norm else s.helper(x))
    x, options = randn(3, 4), SimpleNamespace()
    for options.norm in (None, True):
        torch.testing.assert_close(ours(x, options), theirs(x, options))


def assert_same_batches(theirs, hook=None):
    """`hook(model, features)` gets the result of the model's first Linear."""
    ours = convert(copy.deepcopy(theirs))
    for model in (ours, theirs) if hook else ():
        first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
        first.register_forward_hook(lambda _, __, y, model=model: hook(model, y.detach()))
    for x in randn(3, 2, 4):
        torch.testing.assert_close(ours(x), theirs(x))
    return ours


@pytest.mark.parametrize("stored", [lambda y: y, lambda y: y.sum().item()], ids=["tensor", "number"])
def test_a_block_sees_what_an_earlier_hook_stored(stored):
    def forward(self, x):
        return self.helper(x) if self.extra is None else self.extra + self.helper(x)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), block(forward)).to(DEVICE)
    assert_same_batches(model, lambda model, y: setattr(model[1], "extra", stored(y)))
    assert_same_batches(block(lambda s, x: s.helper(x) * s.scale), lambda s, y: setattr(s, "scale", stored(y)))
    assert_same_batches(block(lambda s, x: s.helper(x) * SCALE), lambda _, y: globals().update(SCALE=stored(y)))


def test_a_block_sees_what_a_layer_or_a_function_stored():
    class Keeper(torch.nn.Module):
        last = 0.0

        def forward(self, x):
            self.last = x.mean()
            return x

    for make in (torch.nn.Sequential, lambda keeper: nn.Sequential(keeper.forward)):
        model = block(lambda s, x: s.net(x) * s.keeper.last)
        model.keeper = Keeper()
        model.net = make(model.keeper)
        assert_same_batches(model)


def test_a_block_sees_what_a_function_in_another_block_stored():
    def keep(x):
        globals().update(SCALE=x.detach().mean())
        return x

    model = block(lambda s, x: s.inner(x) * SCALE)
    model.inner = block(lambda s, x: keep(s.helper(x)))
    assert_same_batches(model)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.act(x + s.a(x)),
        lambda s, x: s.act(s.a(x) + x),
        lambda s, x: x.exp() + s.a(x),
        lambda s, x: s.act(s.a(x)) * x.exp(),
        lambda s, x: (lambda gate: x.exp() * gate)(s.act(s.a(x))),
    ],
)
def test_a_sum_or_a_product_keeps_its_layout(forward):
    ours, theirs = pair(forward)
    for x in (randn(2, 4, 3).transpose(1, 2), randn(2, 6, 4)[:, ::2]):
        assert ours(x).stride() == theirs(x).stride() and fusions(ours)
        assert_same(ours, theirs, x)


def test_arguments_by_name_and_none():
    ours, theirs = pair(lambda s, x, skip: s.a(x) if skip is None else s.a(x) + skip)
    x = randn(3, 4)
    with recording() as launches:
        torch.testing.assert_close(ours(skip=2 * x, x=x), theirs(x, 2 * x))
    torch.testing.assert_close(ours(x, None), theirs(x, None))
    torch.testing.assert_close(ours(x, 1.5), theirs(x, 1.5))
    with pytest.raises(TypeError, match="unexpected"):
        ours(x, other=x)
    assert len(launches) == 1


def test_optional_arguments_and_a_tuple_as_the_result():
    def forward(self, x, mask=None, *, doubles=False, **others):
        y = x + self.b(self.helper(x) if mask is None else self.helper(x).masked_fill(mask, **others))
        return 2 * y if doubles else y, mask, None

    (ours, theirs), x = pair(forward), randn(3, 4)
    for args, kwargs in [((), {}), ((None,), {"doubles": True}), ((x > 0,), {"value": 2.0}), ((), {"doubles": 1})]:
        with recording() as launches:
            torch.testing.assert_close(ours(x, *args, **kwargs), theirs(x, *args, **kwargs))
        assert len(launches) == 2


def test_what_a_trace_assumed_of_the_input_is_checked():
    ours, theirs = (torch.nn.Sequential(block) for block in pair(checking))
    with pytest.raises(AssertionError, match=r"got torch.Size\(\[4\]\)"):
        convert(ours)(randn(4))
    x = randn(3, 4).half()
    torch.testing.assert_close(ours.half()(x), theirs.half()(x), atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("forward", [FLOWS["skip"][0], lambda s, x: s.act(s.a(x)) * x])
def test_a_nested_tensor(forward):
    (ours, theirs), x = pair(forward), torch.nested.nested_tensor([randn(2, 4), randn(3, 4)])
    torch.testing.assert_close(ours(x).unbind(), theirs(x).unbind())


@pytest.mark.parametrize("scales", [False, True])
def test_a_sum_in_place_keeps_its_dtype(scales):
    def forward(self, x):
        out = self.a(x)
        out += self.c.bias * self.b(x) if scales else x
        return out

    ours, theirs = pair(forward)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert ours(randn(3, 4)).dtype == theirs(randn(3, 4)).dtype == torch.bfloat16


def test_children_run_in_their_own_order():
    from torchvision.models.resnet import BasicBlock

    block, seen = BasicBlock(2, 2, downsample=torch.nn.Conv2d(2, 2, 1)).to(DEVICE), []
    for layer in block.children():
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    block(randn(2, 2, 2, 2))
    convert(block)(randn(2, 2, 2, 2))
    assert seen[:7] == seen[7:]


def test_a_reordered_bert_output_keeps_its_order(monkeypatch):
    from transformers.models.bert.modeling_bert import BertConfig, BertOutput

    def forward(self, hidden_states, input_tensor):
        return self.LayerNorm(self.dropout(self.dense(hidden_states))) + input_tensor

    monkeypatch.setattr(BertOutput, "forward", forward)
    theirs = BertOutput(BertConfig(hidden_size=4, intermediate_size=4, num_attention_heads=1)).to(DEVICE).eval()
    ours = convert(copy.deepcopy(theirs))
    assert_same(ours, theirs, randn(3, 4), randn(3, 4))
    assert fusions(ours) == ["LayerNorm + sum"]


STEPS = ["s.a({0})", "s.b({0})", "s.act({0})", "s.same({0})", "s.norm({0})", "TF.gelu({0})", "{0} * {0}.sigmoid()"]
STEPS += ["{0} + {1}", "{0} * {1}", "{0} - {1}", "s.c({0}) + {1}", "{0} * s.scale", "{0} @ s.b.weight.T", "{0}.flip(0)"]
STEPS += ["s.relu_(s.a({0}))", "s.b({0}).add_({1})", "{0} * s.c.bias + {1}", "s.a({0}) if s.training else {1}"]
CHANGES = [
    *[lambda model: None] * 12,
    lambda model: model.train(not model.training),
    lambda model: setattr(model, "scale", -model.scale),
    lambda model: setattr(model, "act", torch.nn.Softsign()),
    lambda model: setattr(model, "b", model.a),
    lambda model: setattr(model.a, "bias", None),
    lambda model: setattr(model.norm, "eps", 0.5),
    lambda model: setattr(model.c, "forward", torch.cos),
    lambda model: model.a.requires_grad_(False),
    lambda model: model.b.weight.detach().mul_(0.5),
    lambda model: model.a.register_forward_hook(lambda _, __, y: -y),
    lambda model: model.act.register_forward_pre_hook(lambda _, args: args[0] / 2),
]


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4)), min_size=2, max_size=7),
    st.lists(st.tuples(st.sampled_from(CHANGES), st.sampled_from([3, 3, 5])), min_size=6, max_size=6),
)
def test_any_block_follows_its_twin_through_any_changes(steps, calls):
    lines = [f"    v{i + 1} = " + step.format(f"v{i}", f"v{max(i - far, 0)}") for i, (step, far) in enumerate(steps)]
    scope = {"TF": TF, "__name__": "random_block"}
    exec("\n".join(["def forward(s, v0):", *lines, f"    return v{len(steps)}"]), scope)
    torch.manual_seed(0)
    ours, theirs = (model.double() for model in pair(scope["forward"]))
    for change, rows in calls:
        change(ours), change(theirs)
        assert_same(ours, theirs, randn(rows, 4, dtype=torch.float64))
    assert not explain(ours).unfused


def test_a_model_that_was_captured_can_be_freed():
    model = convert(block(lambda s, x: s.helper(x)))
    model(randn(3, 4))
    references = [weakref.ref(x) for x in (model, model.a, model.a.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("name", ["functions", "getattr", "a loop", "two inputs", "a closure"])
def test_what_a_flow_reads_compiles_to_one_graph(name):
    torch.compiler.reset()
    forward = FLOWS[name][0]
    ours, theirs = pair(forward)
    inputs = inputs_for(theirs)
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(*inputs), theirs(*inputs))


def test_blocks_of_one_class_share_their_compiled_code():
    torch.compiler.reset()
    first, graphs = convert(block(FLOWS["skip"][0])), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for model in (first, copy.deepcopy(first)):
        torch.compile(model, fullgraph=True, backend=backend)(randn(3, 4))
    assert len(graphs) == 1


def test_a_compiled_block_follows_a_change():
    ours, theirs = pair(lambda s, x: x + s.helper(x) if s.training else s.b(s.helper(x)) * s.scale)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for training, scale in ((True, 2.0), (False, 2.0), (False, 3.0)):
        for model in (ours, theirs):
            model.train(training).scale = scale
        assert_same(compiled, theirs, randn(3, 4))


@pytest.mark.filterwarnings("ignore")
def test_a_block_under_pytorch_s_tracers():
    ours, theirs = pair(FLOWS["gate"][0])
    x = randn(3, 4)
    if hasattr(torch.jit, "trace"):
        torch.testing.assert_close(torch.jit.trace(ours, x)(x), theirs(x))
    torch.testing.assert_close(torch.export.export(ours, (x,), strict=True).module()(x), theirs(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), theirs(x))


def test_a_method_borrowed_from_another_block_uses_that_one_s_layers():
    (ours, theirs), lender = pair(lambda s, x: s.helper(x)), Parts().to(DEVICE)
    ours.helper = theirs.helper = lender.helper
    assert_same(ours, theirs, randn(3, 4))


def straight_through(m, x):
    y = m.a(x)
    with torch.no_grad():
        y += 1
    return m.b(y)


def writes_to_a_copy(m, x):
    y = x.mT + m.a(x)  # PyTorch lays it out as its first operand
    copied = y.contiguous()
    copied += 1
    return y * copied


def adds_to_the_input_of_attention(m, x):
    x += m.attention(x, x, x)[0]
    return x


def overwrites_a_gate(m, x):
    gate = m.a(x)
    y = gate.sigmoid() * x
    gate += 1
    return y + gate


def grows(m, x):
    features = [x.sin()]
    for _ in range(3):
        features.append(m.batch_norm(torch.cat(features, 2)).mean(2, keepdim=True))
    return torch.cat(features, 2)


def tries_again(m, x):
    for jitter in (-1e3, 1e3):
        try:
            return torch.linalg.cholesky(m.a(x) @ m.a(x).mT + jitter * torch.eye(4, device=x.device))
        except torch.linalg.LinAlgError:
            pass


@pytest.mark.parametrize(
    "forward",
    [straight_through, writes_to_a_copy, adds_to_the_input_of_attention, overwrites_a_gate, grows, tries_again],
)
def test_writes_copies_and_errors_stay_where_they_are(forward):
    theirs = block(forward)
    theirs.batch_norm = torch.nn.BatchNorm1d(4, device=DEVICE, track_running_stats=False)
    theirs.attention = torch.nn.MultiheadAttention(4, 1, batch_first=True, device=DEVICE)
    ours = convert(copy.deepcopy(theirs))
    for _ in range(3):
        assert_same(ours, theirs, randn(2, 4, 4))
    assert explain(ours).ours


def test_a_growing_cat_leaves_autograd_no_gradients_to_add():
    model = convert(block(grows, batch_norm=torch.nn.BatchNorm1d(4, affine=False, track_running_stats=False)))
    left = [part.kind for part in explain(model, randn(2, 4, 4, grad=True)).step.left]
    assert left == ["Block"]


@pytest.mark.parametrize("trunk", [torch.clone, lambda x: TF.gelu(x)])
def test_each_head_has_its_own_backward_pass(trunk):
    def forward(m, x):
        x = trunk(x)
        return m.a(x), m.b(x)

    models, x = pair(forward), randn(3, 4, grad=True)
    for _ in range(4):
        outcomes = [zip(model(x), (model.a, model.b), strict=True) for model in models]
        ours, theirs = ([torch.autograd.grad(y.sum(), head.weight) for y, head in heads] for heads in outcomes)
        torch.testing.assert_close(ours, theirs)


def test_products_with_transposed_parameters_share_their_backward_pass():
    ours, theirs = pair(lambda m, x: (x @ m.a.weight.T) * (x @ m.b.weight) + x @ m.c.weight.T)
    assert_same(ours, theirs, randn(3, 4))
    assert fusions(ours)[0] == "matmul | matmul"


def test_a_product_under_enable_grad_has_its_gradient():
    def forward(m, x):
        with torch.enable_grad():
            return x @ m.a.weight

    model = convert(block(forward))
    with torch.no_grad():
        assert model(randn(3, 4)).requires_grad


def test_python_and_numpy_draw_at_every_call():
    def forward(m, x):
        order = list(range(4))
        random.shuffle(order)
        return m.a(x)[order] + torch.from_numpy(np.random.rand(4) / 3).to(x.device)

    x, outcomes = randn(4, 4), []
    for model in pair(forward):
        random.seed(0), np.random.seed(0)
        outcomes.append([model(x) for _ in range(3)])
    torch.testing.assert_close(*outcomes)


def test_an_error_ends_the_modes_that_it_was_raised_in():
    def forward(m, x, index):
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            return m.a(x).cpu().index_select(0, index)

    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        convert(block(forward))(randn(3, 4), torch.tensor([7]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


def test_explain_names_a_change_of_shape_in_place():
    (note,) = explain(convert(block(lambda m, x: m.a(x).unsqueeze_(0))), randn(3, 4)).unfused
    assert "`unsqueeze_` changes a shape in place" in note.note
