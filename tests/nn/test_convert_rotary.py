"""`convert` leaves a rotary embedding that it cannot show to be the same."""

import copy

import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from helpers import DEVICE, randn
from tilewise import convert

calls = 0


def test_a_forward_that_writes_a_global_still_does():
    class Counting(torch.nn.Module):
        def forward(self, x, cos, sin):
            global calls
            calls += 1
            return apply_rotary_pos_emb(x, x, cos, sin)

    convert(Counting())(randn(1, 2, 3, 8), randn(1, 3, 8), randn(1, 3, 8))
    assert calls == 1


def test_a_helper_that_is_patched_between_two_conversions_is_probed_again(monkeypatch):
    sizes = {"vocab_size": 9, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    model, tokens = transformers.LlamaForCausalLM(config).to(DEVICE), torch.arange(4, device=DEVICE)[None]
    convert(copy.deepcopy(model))
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.roll(1, -1))
    expected = model(tokens).logits
    torch.testing.assert_close(convert(model)(tokens).logits, expected, rtol=1e-4, atol=1e-4)
