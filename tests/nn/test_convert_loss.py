"""`convert` gives a language model's loss to our kernels."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from transformers.loss import loss_utils

from helpers import DEVICE, Operators, assert_accurate, names, randn
from tilewise import convert, revert
from tilewise.kernels.runtime import recording

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def llama(cls=transformers.LlamaForCausalLM):
    return cls(transformers.LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=True)).to(DEVICE)


def gpt2():
    config = transformers.GPT2Config(**SIZES, **TOKENS, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


def modern_bert():
    config = transformers.ModernBertConfig(**SIZES, **TOKENS, intermediate_size=24, cls_token_id=0, sep_token_id=0)
    return transformers.ModernBertForMaskedLM(config).to(DEVICE)


def batch():
    tokens = (torch.arange(12, device=DEVICE) * 7 % 50).view(2, 6)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 3 == 0, -100)}


def step(model, **options):
    model.zero_grad()
    output = model(**batch(), **options)
    output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters()}


def kernels_of(model):
    with recording() as launches:
        model(**batch())
    return names(launches)


@pytest.mark.parametrize("make", [llama, gpt2, modern_bert])
def test_a_step_has_the_same_loss_logits_and_gradients(make):
    theirs = make()
    expected, expected_grads = step(theirs, num_items_in_batch=20)
    ours = convert(copy.deepcopy(theirs))
    with Operators() as operators:
        found, grads = step(ours, num_items_in_batch=20)
    torch.testing.assert_close((found.loss, found.logits, grads), (expected.loss, expected.logits, expected_grads))
    assert "_log_softmax" not in operators.computing


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("option", ["", "num_items_in_batch", "ignore_index", "shift_labels"])
def test_the_loss_is_float32_without_a_float32_copy(option, dtype, runs_kernels):
    labels = batch()["labels"].clamp(min=0) if option == "ignore_index" else batch()["labels"]
    values = {"num_items_in_batch": torch.tensor(9), "ignore_index": 7, "shift_labels": labels.flip(1)}
    options = {option: values[option]} if option else {}
    logits = randn(2, 6, 50, dtype=dtype, grad=True)

    def run(loss_function, x):
        loss = loss_function(x, labels, vocab_size=50, **options)
        return loss, *torch.autograd.grad(loss, x)

    ours = convert(llama()).loss_function
    with Operators() as operators:
        loss, grad = run(ours, logits)
    their_loss, their_grad = run(loss_utils.ForCausalLMLoss, logits)
    torch.testing.assert_close(loss, their_loss)
    assert_accurate(grad.to(torch.bfloat16), their_grad.to(torch.bfloat16), their_grad)
    assert grad.dtype == dtype and max(operators.allocated) == logits.nbytes


def test_revert_copies_and_pickles():
    model = llama()
    before = set(vars(model)), set(vars(model.model))
    convert(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert "cross_entropy" in kernels_of(twin)
        assert not kernels_of(revert(twin))
        assert (set(vars(twin)), set(vars(twin.model))) == before
    assert "cross_entropy" in kernels_of(model)


def test_only_counts_it_as_a_cross_entropy_loss():
    assert "cross_entropy" not in kernels_of(convert(llama(), only=torch.nn.Linear))
    model = convert(llama(), only=torch.nn.CrossEntropyLoss)
    assert kernels_of(revert(model, only=torch.nn.Linear)) == ["cross_entropy", "total_loss"]


def test_a_users_own_loss_stays(monkeypatch):
    @functools.wraps(loss_utils.ForCausalLMLoss)
    def mine(*args, **kwargs):
        return loss_utils.ForCausalLMLoss(*args, **kwargs)

    class Overriding(transformers.LlamaForCausalLM):
        loss_function = property(lambda self: mine)

    before, after = llama(), convert(llama())
    before.loss_function = after.loss_function = mine
    for model in (before, after, llama(Overriding)):
        assert convert(model).loss_function is mine and revert(model).loss_function is mine
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", mine)
    assert convert(llama()).loss_function is mine


def test_a_loss_that_computes_something_else_stays(monkeypatch):
    stock = loss_utils.fixed_cross_entropy
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda x, y, count, *rest, **_: stock(x, y, None, *rest))
    assert convert(llama()).loss_function is loss_utils.ForCausalLMLoss


def test_it_converts_on_the_meta_device_and_draws_no_random_numbers():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        state = torch.get_rng_state()
        assert convert(model).loss_function is not loss_utils.ForCausalLMLoss
    assert torch.equal(state, torch.get_rng_state())
