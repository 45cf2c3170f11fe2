"""`convert(model, ops=[...])`: an Op goes where the model computes its reference, and nowhere else."""

import copy
import math
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tilewise
from blocks import assert_same, block, fusions
from helpers import DEVICE, names, randn
from tilewise import convert, explain, revert
from tilewise.benchmarks import suites
from tilewise.kernels.runtime import recording

RAN = []


class Logged(tilewise.Op):
    """Its forward stands for a kernel."""

    def forward(self, *tensors):
        RAN.append(type(self).__name__)
        count = len(self.signature.inputs)
        results = self.reference(*tensors[:count])
        for out, y in zip(tensors[count:], results if isinstance(results, tuple) else [results], strict=True):
            out.copy_(y)


def op_of(reference, **declarations):
    return type("Placed", (Logged,), {"reference": reference, **declarations})()


class Squash(Logged):
    rate: float = 0.5

    def reference(self, x, weight, bias):
        return weight * torch.tanh(self.rate * x) + bias


class Norm(Logged):
    def reference(self, x, weight=None, bias=None):
        return F.layer_norm(x, x.shape[-1:], weight, bias)


def example(name):
    return suites.import_file(str(Path(__file__).parents[3] / "examples" / f"{name}.py"))


def runs_in(model, op, *inputs):
    """How often the Op runs in the model, which gives PyTorch's results, and what was warned of."""
    ours = convert(copy.deepcopy(model), ops=[op])
    RAN.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(ours, model, *inputs or [randn(2, 3, 4)])
    assert explain(ours).ops[op].places == len(RAN) and not explain(ours).unfused
    return len(RAN), " ".join(str(warning.message) for warning in caught if "no place" in str(warning.message))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.norm.weight * torch.tanh(0.5 * x) + m.a.bias,
        lambda m, x: m.a.bias + m.act(x * 0.5) * m.norm.weight,
        lambda m, x: torch.add(x.mul(0.5).tanh().mul(m.norm.weight), other=m.a.bias, alpha=1),
        lambda m, x: (x * 0.5).tanh().mul(m.norm.weight).add_(m.a.bias),
        lambda m, x: F.dropout((x * 0.5).float().tanh(), training=False) * m.norm.weight + m.a.bias,
        lambda m, x: x * torch.tanh(0.5 * x) + x,
    ],
)
def test_any_spelling_is_found(forward):
    assert runs_in(block(forward), Squash()) == (1, "")


def writes_between(m, x):
    y = torch.tanh(0.5 * x)
    x.add_(1)
    return m.norm.weight * y + m.a.bias


def reads_inside(m, x):
    y = torch.tanh(0.5 * x)
    return torch.cat([m.norm.weight * y + m.a.bias, y])


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (
            lambda m, x: m.norm.weight * torch.tanh(0.25 * x) + m.a.bias,
            "is 0.25 in the model, and 0.5 in the reference",
        ),
        (lambda m, x: torch.add(m.norm.weight * torch.tanh(0.5 * x), m.a.bias, alpha=2), "alpha of `add` is 2"),
        (lambda m, x: m.norm.weight * torch.tanh(0.5 * x).to(torch.float64) + m.a.bias, "a cast to torch.float64"),
        (lambda m, x: m.norm.weight * torch.tanh(0.5 * x) - m.a.bias, "reference has `add`, and the model has `sub`"),
        (lambda m, x: m.norm.weight * torch.tanh(x.mul_(0.5)) + m.a.bias, "`mul_` writes to a tensor"),
        (reads_inside, "`tanh` is also read by cat"),
        (writes_between, "the model writes to a tensor"),
        (lambda m, x: m.a(x), "no near miss"),
    ],
)
def test_a_difference_keeps_it_out_and_is_named(forward, why):
    count, warning = runs_in(block(forward), Squash())
    assert count == 0 and why in warning


def without_gradient(self, x):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale


@pytest.mark.parametrize(
    ("reference", "forward", "count"),
    [
        (lambda self, x, y: F.relu6(x + y), lambda m, x: F.hardtanh(m.a(x).add_(x), 0, 6, inplace=True), 1),
        (lambda self, x: x.transpose(0, 1).exp(), lambda m, x: x.transpose(-1, 0).exp(), 1),
        (lambda self, x: x.unflatten(-2, (2, 2)).exp(), lambda m, x: x.unflatten(1, (2, 2)).exp(), 0),
        (without_gradient, lambda m, x: x / x.abs().amax(), 0),
    ],
)
def test_what_looks_different_or_alike(reference, forward, count):
    assert runs_in(block(forward), op_of(reference), randn(4, 4))[0] == count


def test_serves_is_asked():
    narrow = op_of(Norm.reference, serves=lambda self, x, weight, bias: x.shape[-1] > 4)
    count, warning = runs_in(block(lambda m, x: m.norm(x)), narrow)
    assert count == 0 and "`serves` or `dtypes` refuse torch.float32 [2, 3, 4]" in warning


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda: torch.nn.LayerNorm(4), 1),
        (lambda: torch.nn.LayerNorm(4, eps=1e-3), 0),
        (lambda: torch.nn.LayerNorm((3, 4)), 0),
        (lambda: torch.nn.Sequential(torch.nn.LayerNorm(4, bias=False), torch.nn.LayerNorm(4, 1e-5, False)), 2),
        (lambda: tilewise.nn.Sequential(tilewise.nn.Linear(4, 4), tilewise.nn.LayerNorm(4)), 1),
        (lambda: block(lambda m, x: F.layer_norm(x, (4,), bias=m.a.bias, weight=m.b.bias, eps=1e-5)), 1),
    ],
)
def test_layers_containers_and_functions(model, count):
    assert runs_in(model().to(DEVICE), Norm())[0] == count


def test_a_layer_that_convert_leaves_can_be_replaced():
    lookup = op_of(lambda self, ids, table: F.embedding(ids, table), input_dtypes={"ids": (torch.int64,)})
    model = block(lambda m, x: m.table(x.argmax(-1)) + x, table=torch.nn.Embedding(4, 4))
    assert runs_in(model, lookup)[0] == 1


def test_a_reference_may_branch_on_shapes_and_give_several_results():
    def reference(self, x, y):
        _, _, width = x.shape
        assert x.dim() == 3
        total = (x + y) / math.sqrt(width) if width > 2 else x - y
        return total.softmax(-1), total

    def forward(m, x):
        total = (m.a(x) + x) / 2.0
        return m.b(total) * total.softmax(2)

    assert runs_in(block(forward), op_of(reference))[0] == 1


def test_ops_go_in_their_order_before_the_rules_and_neighbours_still_fuse():
    scaled = op_of(lambda self, x, weight, bias: 2 * F.layer_norm(x, x.shape[-1:], weight, bias))
    model = convert(block(lambda m, x: x + m.b(m.act(m.a(m.norm(m.norm(x) * 2))))), ops=[scaled, Norm()])
    RAN.clear()
    model(randn(3, 4))
    assert RAN == ["Placed", "Norm"] and fusions(model) == ["Linear + Tanh + Linear + sum"]
    report = repr(explain(model, randn(3, 4)))
    assert "Norm() has 1 place" in report and "runs the Op" not in report


def test_models_of_one_class_keep_their_own_ops():
    def count(model):
        RAN.clear()
        model(randn(3, 4))
        return len(RAN)

    for first in (block(lambda m, x: m.norm(x)), block(lambda m, x: F.layer_norm(x, (4,)), width=4)):
        second = copy.deepcopy(first)
        assert [count(convert(first, ops=[Norm()])), count(convert(second)), count(first)] == [1, 0, 1]
        assert [count(convert(first)), count(copy.deepcopy(first)), count(convert(first, ops=[]))] == [1, 1, 0]
        assert [count(convert(second, ops=[Norm()])), count(revert(second))] == [1, 0]
    assert count(pickle.loads(pickle.dumps(convert(torch.nn.LayerNorm(4, device=DEVICE), ops=[Norm()])))) == 1


@pytest.mark.parametrize(
    ("ops", "error", "why"),
    [
        (Norm(), TypeError, "list of tilewise.Op instances"),
        ([Norm], TypeError, "list of tilewise.Op instances"),
        ([op_of(lambda self, x: x * getattr(x, "scale", 1.0))], ValueError, "the attribute scale"),
        ([op_of(lambda self, x: x.sin() if x.sum() > 0 else x.cos())], ValueError, "branches on a tensor's values"),
        ([op_of(lambda self, x, y: x.sin())], ValueError, "computes nothing from y"),
        ([op_of(lambda self, x, *, p: x * p)], ValueError, "number p has no default"),
    ],
)
def test_what_cannot_be_placed_is_refused(ops, error, why):
    with pytest.raises(error, match=why):
        convert(torch.nn.Linear(4, 4), ops=ops)


CALLS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: y - x,
    lambda x, y: x * 2,
    lambda x, y: x * 3,
    lambda x, y: x.softmax(0),
    lambda x, y: x.softmax(1),
    lambda x, y: x @ y,
    lambda x, y: y @ x,
]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(CALLS), min_size=2, max_size=4), st.data())
def test_a_random_reference_is_found_and_never_changes_a_result(calls, data):
    def through(calls, x, y):
        x = x.sin() * y
        for call in calls:
            x = call(x, y)
        return x

    others = list(calls)
    others[data.draw(st.integers(0, len(calls) - 1))] = data.draw(st.sampled_from(CALLS))
    model = block(lambda m, x, y: through(calls, x, y) + through(others, y, x), width=4)
    count, _ = runs_in(model, op_of(lambda self, x, y: through(calls, x, y)), randn(4, 4), randn(4, 4))
    assert count == 1 + (others == calls)


def test_the_backend_takes_ops():
    model, x = block(lambda m, x: m.a(m.norm(x))), randn(3, 4)
    RAN.clear()
    with pytest.warns(UserWarning, match=r"Squash\(rate=0.5\) has no place"):
        y = torch.compile(model, backend="tilewise", options={"ops": [Norm(), Squash()]})(x)
    assert RAN == ["Norm"]
    assert_close(y, model(x))


class Gpt(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(20, 32), torch.nn.LayerNorm(32)
        self.qkv, self.out = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        B, T, C = x.shape
        q, k, v = (t.view(B, T, 2, 16).transpose(1, 2) for t in self.qkv(self.norm(x)).split(C, dim=2))
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(B, T, C))
        return {"loss": F.cross_entropy((x @ self.embed.weight.T).flatten(0, 1), labels.flatten())}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, use_cache=False, **sizes))


@pytest.mark.parametrize(("make", "autocast"), [(Gpt, False), (Gpt, True), (llama, False)])
def test_flash_attention_enters_a_language_model(make, autocast):
    theirs = make().to(DEVICE)
    ours = convert(copy.deepcopy(theirs), ops=[example("attention").Flash(causal=True)])
    for length in (6, 9):
        tokens, outcomes = torch.randint(20, (2, length), device=DEVICE), []
        for model in (theirs, ours):
            with recording() as launches:
                with torch.autocast(DEVICE, torch.float16, enabled=autocast):
                    loss = model(input_ids=tokens, labels=tokens)["loss"]
                outcomes.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        assert {"flash", "flash_dq", "flash_dkdv"} <= set(names(launches))
        assert_close(*outcomes, **({"rtol": 1e-2, "atol": 1e-2} if autocast else {"rtol": 1e-4, "atol": 1e-5}))


def test_flash_attention_enters_multi_head_attention_only_as_it_is_called():
    flash, layer = example("attention").Flash, torch.nn.TransformerEncoderLayer(16, 1, 16, 0, batch_first=True)
    ours, x = convert(copy.deepcopy(layer.to(DEVICE)), ops=[flash()]), randn(2, 5, 16)
    with recording() as launches:
        assert_same(ours, layer, x)
    assert "flash" in names(launches)
    with pytest.warns(UserWarning, match="is_causal of `scaled_dot_product_attention` is False in the model"):
        convert(ours, ops=[flash(causal=True)])(x)


def test_the_modulated_norm_enters_a_diffusion_block():
    def forward(m, x, condition):
        shift, scale = m.modulation(F.silu(condition)).chunk(2, dim=1)
        return x + m.mlp(m.norm(x) * (1 + scale[:, None]) + shift[:, None])

    norm = torch.nn.LayerNorm(8, 1e-6, elementwise_affine=False)
    theirs = block(forward, modulation=torch.nn.Linear(8, 16), norm=norm, mlp=torch.nn.Linear(8, 8))
    with recording() as launches:
        ours = convert(copy.deepcopy(theirs), ops=[example("modulated_norm").ModulatedNorm()])
        assert_same(ours, theirs, randn(2, 5, 8), randn(2, 8))
    assert {"modulated_norm", "modulated_norm_backward"} <= set(names(launches)) and fusions(ours) == ["Linear + sum"]
