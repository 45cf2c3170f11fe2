"""`convert` gives a language model's loss to our kernels."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutput

from helpers import DEVICE, Operators, assert_accurate, names, randn
from tilewise import convert, explain, revert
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


def gemma2():
    """It caps its logits."""
    config = transformers.Gemma2Config(**SIZES, **TOKENS, intermediate_size=24, num_key_value_heads=1, head_dim=8)
    return transformers.Gemma2ForCausalLM(config).to(DEVICE)


def logits_of_a_checked_step(theirs, change=lambda model: model, only=None, **options):
    """With `logits=False`, the loss and the gradients are PyTorch's, and so are the logits if there are any."""
    expected, expected_grads = step(theirs, **options)
    ours = convert(copy.deepcopy(theirs), only=only, logits=False)
    found, _ = step(change(ours), **options)
    grads = {name: p.grad for name, p in ours.named_parameters()}
    torch.testing.assert_close((found.loss, grads), (expected.loss, expected_grads))
    if found.logits is not None:
        torch.testing.assert_close(found.logits, expected.logits)
    return found.logits


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 20}], ids=str)
@pytest.mark.parametrize("make", [llama, gpt2, modern_bert])
def test_a_step_without_logits(make, options):
    with recording() as launches:
        assert logits_of_a_checked_step(make(), **options) is None
    assert "order_rows" in names(launches)


def test_a_compiled_step_without_logits():
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    only = torch.nn.Linear, torch.nn.CrossEntropyLoss
    assert logits_of_a_checked_step(llama(), compiled, only, use_cache=False) is None


def test_a_step_of_lora_without_logits():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config)
    assert logits_of_a_checked_step(model) is None
    assert not kernels_of(revert(convert(model, logits=False)))


def test_logits_that_something_needs_are_computed():
    def hooked(model):
        model.lm_head.register_forward_hook(lambda layer, args, output: output + 0)
        return model

    def with_own_loss(model):
        model.loss_function = loss_utils.ForCausalLMLoss
        return model

    assert logits_of_a_checked_step(gemma2()) is not None
    assert logits_of_a_checked_step(llama(), hooked) is not None
    assert logits_of_a_checked_step(llama(), with_own_loss) is not None


def test_only_training_with_labels_goes_without_logits():
    model, tokens = convert(llama(), logits=False), batch()["input_ids"]
    assert model(**batch(), return_dict=False)[1] is None
    assert isinstance(model(tokens).logits, torch.Tensor)
    assert isinstance(model.eval()(**batch()).logits, torch.Tensor)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_call_leaves_the_head_working(error):
    def fail(*_):
        raise error

    model = convert(llama(), logits=False)
    with model.model.register_forward_hook(fail), pytest.raises(error):
        model(**batch())
    assert isinstance(model(batch()["input_ids"]).logits, torch.Tensor)
    assert "forward" not in vars(model.lm_head)


def test_going_without_logits_survives_copies_and_ends_with_revert():
    model = convert(convert(llama(), logits=False), logits=False)
    assert len(model._forward_hooks) == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**batch()).logits is None
        assert revert(twin)(**batch()).logits is not None
        assert not any(value for name, value in vars(twin).items() if "forward" in name and "hooks" in name)
    assert model(**batch()).logits is None


def test_the_option_warns_where_it_does_nothing():
    with pytest.warns(UserWarning, match="logits=False has no effect"):
        convert(torch.nn.Linear(2, 2), logits=False)


def test_logits_that_a_metric_reads_first_keep_their_gradient():
    class Measured(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            with torch.no_grad():
                self.best = logits.argmax(-1)
            return CausalLMOutput(loss=self.loss_function(logits, labels, 50) + (logits**2).mean())

    theirs = llama(Measured)
    ours = convert(copy.deepcopy(theirs), logits=False)
    torch.testing.assert_close(step(ours)[1], step(theirs)[1])


def test_explain_counts_the_step_without_logits():
    with_logits, without = (explain(convert(llama(), logits=logits), **batch()).step for logits in (True, False))
    assert with_logits.ours.operators != without.ours.operators
