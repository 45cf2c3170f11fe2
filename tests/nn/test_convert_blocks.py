"""A block's data flow is learnt from its own forward, and is used only while it holds."""

import copy
import gc
import inspect
import pickle
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as TF

from helpers import DEVICE, randn
from tilewise import convert, explain, nn, revert
from tilewise.kernels.runtime import recording

SKIPS = True
SCALE = 1.0
LOG = []


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Linear(4, 4) for _ in range(3))
        self.act, self.relu_, self.same = torch.nn.Tanh(), torch.nn.ReLU(inplace=True), torch.nn.Identity()
        self.stack = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
        self.scale, self.calls, self.extra = 2.0, 0, None

    def helper(self, x):
        return self.act(self.a(x))

    def either(self, x, y):
        return x if y is None else y


def block_with(forward):
    return type("Block", (Parts,), {"forward": forward})().to(DEVICE)


def fusions(model):
    return [entry.kind for entry in explain(model).fused]


def assert_same(ours, theirs, *inputs):
    """In the result, the gradients, and what becomes of the inputs."""
    outcomes = []
    for model in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        given = [x.clone() for x in leaves]
        y = model(*given)
        gradients = torch.autograd.grad(y.sin().sum(), [*leaves, *model.parameters()], allow_unused=True)
        outcomes.append((y, given, gradients))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def inputs_for(block):
    return [randn(3, 4) for _ in range(block.forward.__code__.co_argcount - 1)]


def pair(forward):
    theirs = block_with(forward)
    return convert(copy.deepcopy(theirs)), theirs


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


FLOWS = {
    "skip": (lambda s, x: x + s.b(s.act(s.a(x))), ["Linear + Tanh + Linear + sum"]),
    "functions": (lambda s, x: s.b(TF.gelu(s.a(x), approximate="tanh")).relu(), ["Linear + GELU + Linear + ReLU"]),
    "a method": (lambda s, x: s.helper(x * s.scale).flatten(), ["Linear + Tanh"]),
    "getattr": (looking_up, ["Linear + Tanh"]),
    "a loop": (looping, ["Linear + LeakyReLU + Linear + LeakyReLU"]),
    "two branches": (lambda s, x: s.helper(x) + s.b(x), ["Linear + Tanh", "Linear + sum"]),
    "an idle shortcut": (lambda s, x: s.a(x) + s.same(x), ["Linear + sum"]),
    "in place": (body_first, ["Linear + sum + Tanh"]),
    "gate": (lambda s, x: s.c(TF.silu(s.a(x)) * s.b(x)), ["Linear + SiLU + product + Linear"]),
    "a closure": (scaled_by(3.0, torch.sin), ["Linear + Tanh"]),
    "difference": (lambda s, x: s.helper(x) - x, ["Linear + Tanh"]),
    "a parameter": (lambda s, x: s.b.bias * s.helper(x), ["Linear + Tanh"]),
    "two inputs": (lambda s, x, y: s.act(y + s.a(x)), ["Linear + sum + Tanh"]),
    "the second input first": (lambda s, x, y: s.a(y) + x, ["Linear + sum"]),
    "an overwritten fork": (lambda s, x: s.a(s.relu_(x)) + s.b(x), ["Linear + sum"]),
    "an input handed on": (lambda s, x: torch.maximum(s.helper(x), x), ["Linear + Tanh"]),
    "a tuple": (unpacking, ["Linear + Tanh", "Linear + sum"]),
    "checks": (checking, ["Linear + sum"]),
    "idle dropout": (lambda s, x: x + TF.dropout(s.a(x), 0.5, not s.training), ["Linear + sum"]),
    "a write to the input": (writing_to_the_input, []),
    "a write to an alias": (writing_to_an_alias, []),
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_users_block_fuses(name):
    forward, expected = FLOWS[name]
    ours, theirs = pair(forward)
    assert fusions(ours) == expected and not explain(ours).unfused
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert_same(ours, theirs, *inputs_for(theirs))
    assert type(revert(ours)) is type(theirs)


def counting(self, x):
    self.calls += 1
    return self.helper(x)


def logging(self, x):
    LOG.append(x)
    return self.helper(x)


def setting_a_global(self, x):
    global SKIPS
    SKIPS = False
    return self.helper(x)


def frozen(self, x):
    with torch.no_grad():
        x = self.a(x)
    return self.b(x)


def crossing(self, x):
    y = self.a(x)
    return (x + y) + self.b(y)


def asking_about_a_result(self, x):
    y = self.helper(x)
    return x if y is None else y


def asking_about_either(self, x):
    y = self.helper(x) if self.training else getattr(self, "extra", None)
    return x if y is None else y


def reading_late(self, x):
    y = self.helper(x)
    return y * self.a.in_features


def using_both_items(self, x):
    y, gate = self.a(x).chunk(2, -1)
    return y * gate


def using_a_tuple_again(self, x):
    both = self.a(x).chunk(2, -1)
    _, _ = both
    return both[1]


REFUSED = [
    (counting, "side effect"),
    (setting_a_global, "side effect"),
    (logging, "unknown code"),
    (lambda s, x: [s.a(x), s.b(x)][0], "does not use"),
    (frozen, "a with"),
    (crossing, "crossing"),
    (asking_about_a_result, "identity"),
    (asking_about_either, "identity"),
    (lambda s, x: s.either(x, s.a(x)), "identity"),
    (lambda s, x: s.a(s.b(x, [])), "a list"),
    (lambda s, x: (s.helper(x), []), "one tensor"),
    (lambda s, x: s.helper(x) if getattr(x, "__class__", None) else x, "inspects"),
    (reading_late, "may have changed"),
    (lambda s, x: s.helper(x) if x.sum() > 0 else x, "branches on a tensor"),
    (lambda s, x: s.helper(x) if x.shape[0] == 3 else x, "shape"),
    (lambda s, x: s.helper(x) if isinstance(x, torch.Tensor) else x, "branches on a tensor"),
    (lambda s, x: s.helper(x) if random.random() < 2 else x, "does not depend"),
    (lambda s, x: s.helper(x) if torch.is_grad_enabled() else x, "does not depend"),
    (lambda s, x, seen=[]: s.helper(x), "default"),
    (lambda s, x: (s.helper(x), s.b(x)), "one tensor"),
    (lambda s, x: torch.addcmul(x, s.a(x), s.b(x)), "two tensors"),
    (lambda s, x: s.helper(x) if x.dim() == 2 else x, "rank"),
    (lambda s, x: s.helper(x) if "4" in f"{x.shape}" else s.b(x), "shape"),
    (lambda s, x: x if s.a(x).dtype == torch.float16 else s.b(x), "dtype"),
    (using_both_items, "more than one item"),
    (using_a_tuple_again, "whole and unpacked"),
]


@pytest.mark.parametrize(("forward", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_what_a_trace_would_miss_is_left_and_does_not_happen(forward, words):
    block, stream = block_with(forward), random.getstate()
    cls = type(block)
    assert type(convert(block)) is cls and isinstance(block.a, nn.Linear) and words in explain(block).unfused[0].note
    assert block.calls == 0 and SKIPS and not LOG and random.getstate() == stream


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
    assert ours.calls == 1 and "side effect" in explain(ours).unfused[0].note


def scaled_if_asked(self, x, scales=False):
    return self.helper(x) * self.scale if scales else self.helper(x)


UNSEEN = {  # a forward, its `extra`, and a change to that
    "a numpy number": (lambda s, x: s.helper(x) * s.extra, np.float64(2), lambda _: np.float64(3)),
    "a list": (lambda s, x: TF.pad(s.helper(x), s.extra), [1, 0], lambda extra: extra.reverse() or extra),
    "an object": (lambda s, x: s.helper(x) if s.extra is None else s.b(x), {}, lambda _: None),
    "another path of a child": (
        lambda s, x: s.helper(s.extra(x, True)),
        block_with(scaled_if_asked),
        lambda extra: setattr(extra, "scale", 3.0) or extra,
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_no_replay_misses_a_change(name):
    forward, extra, change = UNSEEN[name]
    theirs, x = block_with(forward), randn(3, 4)
    theirs.extra = copy.deepcopy(extra)
    ours = convert(copy.deepcopy(theirs))
    for _ in range(3):
        ours(x)
    ours.extra, theirs.extra = change(ours.extra), change(theirs.extra)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x, options: s.b(x) if options.norm else s.helper(x),
        lambda s, x, options: s.helper(x) if options.norm is None else s.b(x),
        lambda s, x, options: s.helper(x) if options.type == "plain" else s.b(x),
        lambda s, x, options: s.helper(x) if options.dtype is None else s.b(x),
    ],
)
def test_an_argument_s_attribute_may_have_the_name_of_a_tensor_s(forward):
    (ours, theirs), x, options = pair(forward), randn(3, 4), SimpleNamespace(norm=None, type="plain", dtype=None)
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

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), block_with(forward)).to(DEVICE)
    ours = assert_same_batches(model, lambda model, y: setattr(model[1], "extra", stored(y)))
    assert fusions(ours) == ["Linear + Tanh"]
    assert_same_batches(block_with(lambda s, x: s.helper(x) * s.scale), lambda s, y: setattr(s, "scale", stored(y)))
    assert_same_batches(block_with(lambda s, x: s.helper(x) * SCALE), lambda _, y: globals().update(SCALE=stored(y)))


def test_a_block_sees_what_a_layer_or_a_function_stored():
    class Keeper(torch.nn.Module):
        last = 0.0

        def forward(self, x):
            self.last = x.mean()
            return x

    for make in (torch.nn.Sequential, lambda keeper: nn.Sequential(keeper.forward)):
        block = block_with(lambda s, x: s.net(x) * s.keeper.last)
        block.keeper = Keeper()
        block.net = make(block.keeper)
        assert "may have changed" in explain(assert_same_batches(block)).unfused[0].note


def test_a_block_sees_what_a_function_in_another_block_stored():
    def keep(x):
        globals().update(SCALE=x.detach().mean())
        return x

    block = block_with(lambda s, x: s.inner(x) * SCALE)
    block.inner = block_with(lambda s, x: keep(s.helper(x)))
    assert_same_batches(block)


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
        assert len(launches) == (3 if type(kwargs.get("doubles")) is int else 2)  # a trace cannot branch on a number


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
    assert seen[:7] == seen[7:] and isinstance(block, nn.Module)


def test_a_reordered_bert_output_keeps_its_order(monkeypatch):
    from transformers.models.bert.modeling_bert import BertConfig, BertOutput

    def forward(self, hidden_states, input_tensor):
        return self.LayerNorm(self.dropout(self.dense(hidden_states))) + input_tensor

    monkeypatch.setattr(BertOutput, "forward", forward)
    theirs = BertOutput(BertConfig(hidden_size=4, intermediate_size=4, num_attention_heads=1)).to(DEVICE).eval()
    ours = convert(copy.deepcopy(theirs))
    assert_same(ours, theirs, randn(3, 4), randn(3, 4))
    assert fusions(ours) == ["LayerNorm + sum"]


STEPS = ["s.a({})", "s.b({})", "s.act({})", "s.same({})", "{}.relu()", "({} + {})", "({} * {})", "({} - {})"]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 2), st.integers(1, 4)), min_size=1, max_size=6))
def test_any_forward_keeps_its_answers(steps):
    lines = [
        f"    v{i} = " + step.format(f"v{max(i - near, 0)}", f"v{max(i - far, 0)}")
        for i, (step, near, far) in enumerate(steps, 1)
    ]
    names = {}
    exec("\n".join(["def forward(s, v0):", *lines, f"    return v{len(steps)}"]), names)
    assert_same(*pair(names["forward"]), randn(2, 4))


def test_a_block_keeps_its_own_methods_and_can_be_freed():
    class Own(Parts):
        def forward(self, x):
            return self.helper(x)

        def close(self):
            return "its own"

    block = Own()
    block._flows = block._conditions = []
    convert(block)(torch.randn(3, 4))
    assert fusions(block) and block.close() == "its own"
    child = weakref.ref(block.a)
    del block
    assert child() is None


def test_a_refused_trace_holds_no_layer():
    block = block_with(lambda s, x: s.inner.helper(x) * s.scale)
    block.inner = Parts()
    inner = weakref.ref(convert(block).inner)
    del block
    gc.collect()
    assert inner() is None


def test_a_class_that_watches_its_subclasses_is_left():
    class Registered(Parts):
        forward = Parts.helper

        def __init_subclass__(cls):
            raise AssertionError

    assert "rules of its own" in explain(convert(Registered())).unfused[0].note


@pytest.mark.parametrize("name", ["functions", "getattr", "a loop", "a parameter", "two inputs", "a closure"])
def test_what_a_flow_reads_compiles_to_one_graph(name):
    torch.compiler.reset()
    forward = FLOWS[name][0]
    ours, theirs = pair(forward)
    inputs = inputs_for(theirs)
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(*inputs), theirs(*inputs))


def test_blocks_of_one_class_share_their_compiled_code():
    torch.compiler.reset()
    first, graphs = convert(block_with(FLOWS["skip"][0])), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in (first, copy.deepcopy(first)):
        torch.compile(block, fullgraph=True, backend=backend)(randn(3, 4))
    assert len(graphs) == 1


def test_a_compiled_block_follows_a_change():
    ours, theirs = pair(lambda s, x: x + s.helper(x) if s.training else s.b(s.helper(x)) * s.scale)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for training, scale in ((True, 2.0), (False, 2.0), (False, 3.0)):
        for block in (ours, theirs):
            block.train(training).scale = scale
        assert_same(compiled, theirs, randn(3, 4))


@pytest.mark.filterwarnings("ignore")
def test_a_block_under_pytorch_s_tracers():
    ours, theirs = pair(FLOWS["gate"][0])
    x = randn(3, 4)
    if hasattr(torch.jit, "trace"):
        torch.testing.assert_close(torch.jit.trace(ours, x)(x), theirs(x))
    torch.testing.assert_close(torch.export.export(ours, (x,), strict=True).module()(x), theirs(x))
    with pytest.raises(TypeError, match="revert"):
        torch.fx.symbolic_trace(ours)


def test_a_method_borrowed_from_another_block_uses_that_one_s_layers():
    (ours, theirs), lender = pair(lambda s, x: s.helper(x)), Parts().to(DEVICE)
    ours.helper = theirs.helper = lender.helper
    assert_same(ours, theirs, randn(3, 4))


def test_pickles_of_the_first_release_name_a_class_for_each_block():
    from torchvision.models.resnet import BasicBlock

    block, x = convert(BasicBlock(2, 2)).to(DEVICE).eval(), randn(1, 2, 3, 3)
    names = "BasicBlock Bottleneck ResNet InvertedResidual TimmBasicBlock TimmBottleneck TimmMlp Gpt2Mlp"
    today = pickle.dumps(block, protocol=2)
    assert b"blocks\nBlock\n" in today
    for name in [*names.split(), "BertIntermediate", "BertOutput", "GatedMlp"]:
        loaded = pickle.loads(today.replace(b"blocks\nBlock\n", f"blocks\n{name}\n".encode()))
        assert type(loaded) is type(block)
    assert torch.equal(loaded(x), block(x))
