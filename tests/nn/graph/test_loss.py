"""`convert` gives a language model's loss to our kernels."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutput

from blocks import pair
from helpers import DEVICE, Operators, assert_accurate, names, randn
from tilewise import convert, explain, revert
from tilewise.kernels.runtime import recording
from tilewise.nn.graph.rules import loss as rules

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


@pytest.mark.parametrize("option", ["", "num_items_in_batch", "ignore_index", "shift_labels"])
def test_the_loss_is_float32_without_a_float32_copy(option, runs_kernels):
    labels = batch()["labels"].clamp(min=0) if option == "ignore_index" else batch()["labels"]
    values = {"num_items_in_batch": torch.tensor(9), "ignore_index": 7, "shift_labels": labels.flip(1)}
    options = {option: values[option]} if option else {}
    logits = randn(2, 6, 50, dtype=torch.bfloat16, grad=True)
    ours, theirs = pair(lambda _, x: loss_utils.ForCausalLMLoss(x, labels, vocab_size=50, **options))

    def run(model):
        loss = model(logits)
        return loss, *torch.autograd.grad(loss, logits)

    with Operators() as operators:
        loss, grad = run(ours)
    their_loss, their_grad = run(theirs)
    torch.testing.assert_close(loss, their_loss)
    assert_accurate(grad, their_grad, their_grad)
    assert max(operators.allocated) == logits.nbytes


def test_revert_copies_and_pickles():
    model = llama()
    before = set(vars(model)), set(vars(model.model))
    convert(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert "cross_entropy" in kernels_of(twin)
        assert not kernels_of(revert(twin))
        assert (set(vars(twin)), set(vars(twin.model))) == before
    assert "cross_entropy" in kernels_of(model)


def test_a_users_own_loss_runs():
    def mine(*args, **kwargs):
        return 2 * loss_utils.ForCausalLMLoss(*args, **kwargs)

    model = convert(llama())
    loss = model(**batch()).loss
    model.loss_function = mine
    torch.testing.assert_close(model(**batch()).loss, 2 * loss)


def gemma2():
    """It caps its logits."""
    config = transformers.Gemma2Config(**SIZES, **TOKENS, intermediate_size=24, num_key_value_heads=1, head_dim=8)
    config.final_logit_softcapping = 0.1
    return transformers.Gemma2ForCausalLM(config).to(DEVICE)


def cohere():
    """It multiplies them."""
    return transformers.CohereForCausalLM(transformers.CohereConfig(**SIZES, **TOKENS, intermediate_size=24)).to(DEVICE)


def granite():
    """It divides them."""
    config = transformers.GraniteConfig(**SIZES, **TOKENS, intermediate_size=24, logits_scaling=0.25)
    return transformers.GraniteForCausalLM(config).to(DEVICE)


def logits_of_a_checked_step(theirs, change=lambda model: model, **options):
    """With `logits=False`, the loss and the gradients are PyTorch's, and so are the logits if there are any."""
    expected, expected_grads = step(theirs, **options)
    ours = convert(copy.deepcopy(theirs), logits=False)
    found, _ = step(change(ours), **options)
    grads = {name: p.grad for name, p in ours.named_parameters()}
    torch.testing.assert_close((found.loss, grads), (expected.loss, expected_grads))
    if found.logits is not None:
        torch.testing.assert_close(found.logits, expected.logits)
    return found.logits


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 20}], ids=str)
@pytest.mark.parametrize("make", [llama, gpt2, modern_bert, gemma2, cohere, granite])
def test_a_step_without_logits(make, options):
    with recording() as launches:
        assert logits_of_a_checked_step(make(), **options) is None
    assert "order_rows" in names(launches)


def test_a_compiled_step_without_logits():
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert logits_of_a_checked_step(llama(), compiled, use_cache=False) is None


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

    with pytest.warns(UserWarning, match="logits=False has no effect"):
        assert logits_of_a_checked_step(llama(), hooked) is not None


def test_a_hook_on_the_head_can_keep_its_logits():
    model, kept = convert(llama(), logits=False), []
    assert model(**batch()).logits is None
    model.lm_head.register_forward_hook(lambda layer, args, output: kept.append(output))
    with pytest.warns(UserWarning, match="logits=False has no effect"):
        assert model(**batch()).logits is kept[0] is not None


@pytest.mark.parametrize("options", [{"use_cache": False}, {"attention_mask": torch.ones(2, 6, device=DEVICE)}])
def test_a_mask_that_is_read_costs_no_logits(options):
    assert convert(llama(), logits=False)(**batch(), **options).logits is None


class Head(torch.nn.Module):
    """Its call is `function(layer, x, target)`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = torch.nn.Linear(4, 21, device=DEVICE), function

    def forward(self, x, target):
        return self.function(self.layer, x, target)


def plain(layer, x, target, change=lambda logits: logits, **options):
    return cross_entropy(change(layer(x)).view(-1, 21), target, **options)


def is_fused(function, rows=16, dtype=None):
    """Whether the default conversion makes the gradients in forward. They are PyTorch's in any case."""
    theirs, x, target = Head(function), randn(2, rows // 2, 4, grad=True), torch.arange(rows, device=DEVICE)

    def run(model, x=x):
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            loss = model(x, target.masked_fill(target % 3 == 0, -100))
        loss = (loss[0] if isinstance(loss, tuple) else loss).sum()
        return [loss, *torch.autograd.grad(1024 * loss, [x, *model.parameters()])]

    ours = convert(copy.deepcopy(theirs))
    with recording() as launches:
        found = run(ours)
    for a, b, exact in zip(found, run(theirs), run(theirs.double(), x.double()), strict=True):
        assert_accurate(a.to(dtype or a.dtype), b.to(dtype or b.dtype), exact)
    torch.testing.assert_close([run(ours), run(ours)], [found, found], rtol=0, atol=0)
    assert "cross_entropy" in names(launches)
    assert ("order_rows" in names(launches)) != ("cross_entropy_backward" in names(launches))
    return "order_rows" in names(launches)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(rules, "_LEAST_LOGITS", 0)


CHANGES = {
    "none": (lambda z: z, True),
    "scaled twice": (lambda z: 3 * z / 2, True),
    "capped": (lambda z: -2 * torch.tanh(z * 0.7), True),
    "capped twice": (lambda z: (2 * (z * 2).tanh()).tanh(), False),
    "inverted": (lambda z: torch.div(2, z.square() + 1), False),
    "times zero": (lambda z: z * 0, False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_that_nothing_else_reads_fuse_by_default(change, any_size):
    function, fuses = CHANGES[change]
    assert is_fused(functools.partial(plain, change=function)) == fuses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_unread_logits_under_autocast(dtype, any_size):
    capped = functools.partial(plain, change=lambda z: 3 * (z.float() / 3).tanh())
    assert is_fused(capped, dtype=dtype) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("index", [0, slice(1), None], ids=str)
def test_a_bias_that_broadcasts_keeps_the_logits(index, any_size):
    def function(layer, x, target):
        return plain(lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias[index]), x, target)

    assert not is_fused(function)


def test_the_default_leaves_what_would_not_gain(any_size, monkeypatch):
    def returned(layer, x, target):
        logits = layer(x)
        return cross_entropy(logits.flatten(0, 1), target), logits

    def checkpointed(layer, x, target):
        return checkpoint(plain, layer, x, target, use_reentrant=False)

    assert not any(map(is_fused, (returned, checkpointed, functools.partial(plain, reduction="none"))))
    assert not is_fused(plain, rows=14)
    monkeypatch.setattr(rules, "_LEAST_LOGITS", 16 * 21 + 1)
    assert not is_fused(plain)


def test_a_step_under_the_trainer_s_autocast_has_no_logits(tmp_path):
    model, rows = convert(llama(), logits=False), [{name: x[0].cpu() for name, x in batch().items()}] * 2
    settings = {"bf16": True, "use_cpu": DEVICE == "cpu", "max_steps": 2, "save_strategy": "no", "report_to": []}
    with recording() as launches:
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows).train()
    assert "order_rows" in names(launches) and model(**batch()).logits is None


def test_only_training_with_labels_goes_without_logits():
    model, tokens = convert(llama(), logits=False), batch()["input_ids"]
    assert model(**batch(), return_dict=False)[1] is None
    assert isinstance(model(tokens).logits, torch.Tensor)
    assert isinstance(model.eval()(**batch()).logits, torch.Tensor)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_call_costs_later_ones_nothing(error):
    def fail(*_):
        raise error

    model = convert(llama(), logits=False)
    with model.model.register_forward_hook(fail), pytest.raises(error):
        model(**batch())
    assert model(**batch()).logits is None and not explain(model).unfused


def test_going_without_logits_survives_copies_and_ends_with_revert():
    model = convert(convert(llama(), logits=False), logits=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**batch()).logits is None
        assert revert(twin)(**batch()).logits is not None
    assert model(**batch()).logits is None


@pytest.mark.filterwarnings("ignore:.*logits=False")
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
