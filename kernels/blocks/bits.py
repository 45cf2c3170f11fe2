"""An activation's mask at one bit an element: bit i of the int32 word w belongs to element 32 w + i.

Words are little-endian, so a kernel may also move the mask as bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MASK_BITS = 32


@triton.jit
def pack(flags: tl.tensor, BITS: tl.constexpr = 32) -> tl.tensor:
    """Booleans [..., BITS n] as words [..., n]."""
    # Reshaped in one step: after adding an axis, Triton would move every flag through shared memory.
    groups = tl.reshape(flags, _with_last(flags.shape, flags.shape[-1] // BITS, BITS))
    return tl.sum(groups.to(tl.int32) << tl.arange(0, BITS), axis=-1)


@triton.jit
def unpack(words: tl.tensor, BITS: tl.constexpr = 32) -> tl.tensor:
    """Words [..., n] as booleans [..., BITS n]."""
    bits = tl.expand_dims(words.to(tl.int32), -1) & (1 << tl.arange(0, BITS))
    return tl.reshape(bits != 0, _with_last(words.shape, words.shape[-1] * BITS))


@triton.jit
def bit_of(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The flags of the elements `index`, given for each the word that holds it. Tiles may then start anywhere."""
    return ((words >> (index % 32).to(tl.int32)) & 1) != 0


@triton.constexpr_function
def _with_last(shape: tuple[int, ...], *sizes: int) -> list[int]:
    return [*shape[:-1], *sizes]


def unpack_in_pytorch(words: Tensor, width: int) -> Tensor:
    """Words [..., n] as booleans [..., width]."""
    shifts = torch.arange(MASK_BITS, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 1).bool().flatten(-2)[..., :width]
