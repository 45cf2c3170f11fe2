"""The layers on either side of attention fuse, for as long as nobody could tell."""

import copy
import pickle

import pytest
import torch
import transformers

from blocks import fusions
from helpers import DEVICE, Operators, names, randn, same_bits
from tilewise import convert
from tilewise.kernels.runtime import recording
from tilewise.kernels.runtime.internals import Observer


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(4, 4) for _ in range(4))
        self.between = torch.nn.Identity()

    def forward(self, x, mask=None):
        query = self.between(self.q(x))
        scores = query @ self.k(x).mT / x.shape[-1]
        weights = scores.softmax(-1)
        y = weights @ self.v(x)
        y = self.out(y)
        return y, weights


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = torch.nn.LayerNorm(4), Attention()

    def forward(self, x, **others):
        y, weights = self.attention(self.norm(x), **others)
        return x + y, weights


def step(model, x, result=0):
    y = model(x, mask=None)[result]
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True)


def test_a_users_attention_fuses():
    theirs, x = Layer().to(DEVICE), randn(3, 4, grad=True)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(theirs))))
    with Operators() as operators:
        found = step(ours, x)
    assert fusions(ours) == ["Linear | Linear | Linear", "Linear + sum"]
    torch.testing.assert_close(found, step(theirs, x))
    torch.testing.assert_close(step(ours, x, result=1), step(theirs, x, result=1))
    assert "add" not in operators.computing


def negated(layer):
    layer.register_forward_hook(lambda _, __, y: -y)


CHANGES = {
    "a hook on the first": lambda attention: negated(attention.q),
    "a hook on the last": lambda attention: negated(attention.out),
    "a hook on the whole": lambda attention: attention.register_forward_hook(lambda _, __, y: (-y[0], y[1])),
    "a wrapper": lambda attention: setattr(attention, "k", torch.nn.Sequential(attention.k, torch.nn.Tanh())),
    "one child twice": lambda attention: setattr(attention, "v", attention.k),
    "a frozen child": lambda attention: setattr(attention, "v", attention.v.requires_grad_(False)),
    "a function": lambda attention: (delattr(attention, "out"), setattr(attention, "out", torch.sin)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name):
    theirs, x = Layer().to(DEVICE), randn(3, 4, grad=True)
    ours, results = convert(copy.deepcopy(theirs)), []
    for model in (ours, theirs):
        model(x)
        CHANGES[name](model.attention)
        y, _ = model(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), x)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_input_between_two_projections_counts(mode):
    theirs, x = Attention().to(DEVICE), randn(3, 4)
    results = []
    for model in (convert(copy.deepcopy(theirs)), theirs):
        with mode():
            given = x.clone()
            model.between.register_forward_hook(lambda *_, given=given: given.neg_().clone())
            results.append(model(given))
    torch.testing.assert_close(*results)


def test_a_patch_of_the_class_takes_effect(monkeypatch):
    model, x = convert(Layer()).to(DEVICE), randn(3, 4)
    monkeypatch.setattr(Attention, "forward", lambda self, x: (self.q(x), None))
    torch.testing.assert_close(model(x)[0], x + model.attention.q(model.norm(x)))


def test_reloaded_code_takes_effect(monkeypatch):
    model, x = convert(Layer()).to(DEVICE), randn(3, 4)
    model(x)
    monkeypatch.setattr(Attention.forward, "__code__", (lambda self, x, mask=None: (self.q(x), None)).__code__)
    torch.testing.assert_close(model(x)[0], x + model.attention.q(model.norm(x)))


def test_a_forward_that_its_decorator_compiles():
    class CompiledAttention(Attention):
        @torch.compile(fullgraph=True, backend="eager")
        def forward(self, x):
            return self.q(x) * self.k(x) / x.shape[-1]

    theirs, x = CompiledAttention().to(DEVICE), randn(3, 4)
    torch.testing.assert_close(convert(copy.deepcopy(theirs))(x), theirs(x))


@pytest.mark.parametrize(("batch_first", "shape"), [(True, (2, 3, 8)), (False, (2, 3, 8)), (True, (3, 8))])
def test_self_attention_copies_no_projection(batch_first, shape):
    theirs, x = torch.nn.MultiheadAttention(8, 2, batch_first=batch_first).to(DEVICE), randn(*shape, grad=True)
    ours, results = convert(copy.deepcopy(theirs)), []
    for layer in (theirs, ours):
        with Operators() as operators:
            y, weights = layer(x, x, x, need_weights=False)
            results.append((y, weights, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results)
    assert "select_backward" not in operators.computing
    with pytest.raises(AssertionError, match="embedding dimension"):
        ours(*[randn(3, 4)] * 3, need_weights=False)


@pytest.mark.parametrize(
    "place", ["torch.nn.functional.multi_head_attention_forward", "torch.nn.MultiheadAttention.forward"]
)
def test_self_attention_gives_way_to_a_patch(place, monkeypatch):
    layer, x = convert(torch.nn.MultiheadAttention(4, 1)).to(DEVICE), randn(3, 4)
    monkeypatch.setattr(place, lambda *_, **__: (x, None))
    assert layer(x, x, x, need_weights=False)[0] is x


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=9)).to(DEVICE)


TOKENS = [[3, 4, 5], [6, 7, 3]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_a_converted_layer():
    model, tokens, results = convert(llama()), torch.tensor(TOKENS, device=DEVICE), []
    for _ in range(2):
        with recording() as launches:
            loss = model(tokens, labels=tokens, use_cache=False).loss
            results.append(torch.autograd.grad(loss, list(model.parameters())))
        count = names(launches).count("normalize")
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert count == 5


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_caches_hidden_states_and_adapters():
    from peft import LoraConfig, inject_adapter_in_model

    theirs, tokens, results = llama(), torch.tensor(TOKENS, device=DEVICE), []
    for model in (convert(copy.deepcopy(theirs)), theirs):
        first = model(tokens, use_cache=True)
        torch.manual_seed(0)
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False), model)
        second = model(tokens[:, :1], past_key_values=first.past_key_values, output_hidden_states=True)
        results.append((first.logits, second.logits, second.hidden_states))
    torch.testing.assert_close(*results)


def test_attention_is_the_one_that_eager_runs():
    theirs, tokens, calls = llama(), torch.tensor(TOKENS, device=DEVICE), []

    class Attentions(Observer):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "attention" in func.name():
                calls.append((func, [x for x in args if isinstance(x, bool)], (kwargs or {}).get("attn_mask") is None))
            return func(*args, **(kwargs or {}))

    for mask in (None, torch.ones_like(tokens), (tokens != 3).long()):
        calls.clear()
        for model in (convert(copy.deepcopy(theirs)), theirs):
            with Attentions():
                model(tokens, attention_mask=mask)
        assert len(calls) == 2 and calls[0] == calls[1]


def test_generate(runs_kernels):
    theirs, tokens = llama().eval(), torch.tensor(TOKENS, device=DEVICE)
    ours = convert(copy.deepcopy(theirs))
    found, expected = (model.generate(tokens, min_new_tokens=5, max_new_tokens=5) for model in (ours, theirs))
    assert torch.equal(found, expected) and "Linear | Linear | Linear" in fusions(ours)


def bert_layer():
    config = transformers.BertConfig(hidden_size=8, intermediate_size=12, num_attention_heads=2)
    config._attn_implementation = "sdpa"
    return transformers.models.bert.modeling_bert.BertLayer(config)


def bart_layer():
    config = transformers.BartConfig(d_model=8, encoder_ffn_dim=12, encoder_attention_heads=2, dropout=0.0)
    config._attn_implementation = "sdpa"
    return transformers.models.bart.modeling_bart.BartEncoderLayer(config).to(DEVICE)


def test_a_layer_may_ask_whether_its_last_norm_gave_float16():
    theirs, x = bart_layer(), randn(2, 3, 8)
    ours = convert(copy.deepcopy(theirs))
    torch.testing.assert_close(ours(x, None), theirs(x, None))
    assert "Linear + GELUActivation + Linear + sum" in fusions(ours)
    ours.final_layer_norm.register_forward_hook(lambda _, __, y: y.half() / 0)
    assert ours(x, None).isfinite().all()


def vit_layer():
    from torchvision.models.vision_transformer import EncoderBlock

    return EncoderBlock(2, 8, 12, dropout=0.0, attention_dropout=0.0)


@pytest.mark.parametrize("build", [bert_layer, vit_layer])
def test_what_follows_attention_is_replayed_while_it_stays_the_same(build):
    layer, x = convert(build().to(DEVICE)), randn(2, 3, 8, grad=True)
    last = [child for child in layer.modules() if isinstance(child, torch.nn.Linear)][-1]

    def step():
        torch.manual_seed(0)
        y = layer(x)
        return (
            f"{y.grad_fn} after {y.grad_fn.next_functions}",
            y,
            *torch.autograd.grad(y, [x, *layer.parameters()], x.detach()),
        )

    def assert_as_written():
        name, *found = step()
        with recording():  # whoever watches the launches sees every call
            _, *expected = step()
        assert all(map(same_bits, found, expected)) and "Block" in name

    for _ in range(3):
        step()
    assert_as_written()
    last.bias = torch.nn.Parameter(randn(8))
    assert_as_written()
