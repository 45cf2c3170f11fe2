"""`explain(model, *inputs)` counts a training step, and changes nothing."""

import copy
import random

import numpy
import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint

from helpers import DEVICE, Operators, randn
from tilewise import Op, convert, explain
from tilewise.kernels.runtime import recording, uses_kernels


class Wavy(torch.nn.Module):
    def forward(self, x):
        return x.sin()


class Calling(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def parts(step):
    return {part.kind: (part.launches, dict(part.operators)) for part in step.left}


def test_the_count_is_that_of_a_real_step():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), Wavy(), torch.nn.LayerNorm(16)).to(DEVICE)
    x = randn(4, 8)
    assert explain(model).step is None and explain(model, x).step.ours.launches == 0
    step = explain(convert(model), x).step
    with recording() as launches, Operators() as operators:
        model(x).backward(randn(4, 16))
    size = 4 * 16 * 4
    assert parts(step) == {"Wavy": (3, {"sin": 2 * size, "cos": 2 * size, "mul": 3 * size})}
    assert step.ours.launches == len(launches) and {"sin", "cos", "mul"} <= set(operators.computing)
    assert step.launches == len(launches) + 3 and step.bytes == step.ours.bytes + 7 * size
    assert "of bytes left in Wavy (mul, sin, cos)" in str(explain(model, x))


def test_a_users_op_is_ours():
    @triton.jit
    def unused_kernel(x_ptr, out_ptr):
        pass

    class CountedSine(Op):
        def reference(self, x):
            return x.sin()

        def forward(self, x, out):
            unused_kernel[(1,)](x, out)

    step = explain(Calling(lambda _, x: CountedSine()(x)), randn(4)).step
    assert step.ours.operators == {"unused_kernel": 32} and not step.left


def test_bytes_are_each_operand_once():
    with torch.device("meta"):
        layer = convert(torch.nn.Linear(2**14, 2**16, bias=False)).bfloat16().requires_grad_(False)
        step = explain(layer, torch.empty(2**20, 2**14, dtype=torch.bfloat16)).step
    assert (step.launches, step.ours.bytes) == (1, 2 * (2**34 + 2**30 + 2**36))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nothing_changes(mode):
    class Restless(torch.nn.Module):
        def forward(self, x):
            self.log.append(x * random.random() * numpy.random.rand() * torch.rand(()).item())
            return x.relu_()

    layers = Restless(), torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Dropout()
    model, x, calls = convert(torch.nn.Sequential(*layers)).to(DEVICE), randn(4, 8), []
    model[0].log, model[1].bias.grad = [], torch.ones(8, device=DEVICE)
    fused = explain(model, x).step.launches
    model[2].register_forward_hook(lambda *_: calls.append(1))
    model[1].weight.register_hook(calls.append)

    def state():
        streams = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:3]
        return copy.deepcopy((x, model.state_dict(), [p.grad for p in model.parameters()])), repr(streams)

    before = state()
    with mode():
        assert explain(model, x).step.launches > fused
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1] == before[1] and not calls and not model[0].log


def test_attention_and_dropout_count_as_on_a_gpu():
    layer, x = convert(torch.nn.MultiheadAttention(8, 2)), randn(5, 8)
    model = Calling(lambda layer, x: torch.dropout(layer(x, x, x, need_weights=False)[0], 0.5, True), layer)
    found = parts(explain(model, x).step)
    assert found["Calling"][0] == 2 and sum("attention" in name for name in found["MultiheadAttention"][1]) == 2
    assert torch.dropout(x.to("meta").requires_grad_(), 0.5, True).grad_fn.name() == "MulBackward0"  # as before


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_twice(reentrant):
    x = randn(4).requires_grad_()
    model = Calling(lambda layer, x: checkpoint(layer, x.exp(), use_reentrant=reentrant).exp(), torch.nn.Tanh())
    assert parts(explain(model, x).step)["Tanh"][1]["tanh"] == 2 * 2 * x.nbytes and x.grad is None


def test_a_model_may_ask_about_its_inputs():
    def masking(layer, x, mask):
        lengths = torch.zeros(2, dtype=torch.int64, device=x.device)
        lengths[:] += mask.sum(1)
        return x if mask.all() else x[mask].exp()[: lengths.tolist()[1]].sin()

    model, x = Calling(masking), randn(2, 3)
    assert "exp" not in parts(explain(model, x, torch.ones(2, 3, dtype=torch.bool, device=DEVICE)).step)["Calling"][1]
    found = parts(explain(model, x, torch.tensor([[1, 1, 1], [1, 1, 0]], device=DEVICE) > 0).step)["Calling"][1]
    assert (found["exp"], found["sin"]) == (2 * 5 * 4, 2 * 2 * 4)


def test_a_language_model_at_full_size():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = convert(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1)).bfloat16())
    tokens = torch.zeros(2, 1024, dtype=torch.int64)
    step = explain(model, tokens, attention_mask=torch.ones_like(tokens), labels=tokens).step
    assert step.ours.bytes > 0.7 * step.bytes and "LlamaAttention" in parts(step)
    assert any("cross_entropy" in name for name in step.ours.operators)


def test_what_cannot_be_counted_says_why():
    norm, x = torch.nn.BatchNorm1d(4).to(DEVICE), randn(3, 4)
    for model, words in (
        (Calling(lambda layer, x: x if layer(x).sum() > 0 else -x, norm), "branches on its activations"),
        (Calling(lambda _, x: norm(x), norm), "calls the model itself"),
        (torch.nn.LazyLinear(4), "UninitializedParameter"),
        (convert(torch.nn.Linear(5, 5)), "shapes"),
    ):
        with pytest.raises(RuntimeError, match=words):
            explain(model, x)
    assert norm.num_batches_tracked == 0 and not uses_kernels(x.to("meta"))
