"""Moving an existing model onto Tilewise's kernels.

`registry` decides what each class becomes, and `swap` converts and reverts. A layer of another library is proposed
in `lookalikes` and checked by `probe`. A block is read by `tracing`, arranged as a chain by `flow`, and run by
`blocks`. `redirect` runs a layer's own code with a function of ours in it, as `rotary` does. `explanation` reports,
with what `step` counts on a copy made by `hollow`. `loss` replaces a language model's loss, and `head` spares it the
logits.
"""

from tilewise.nn.convert import lookalikes  # noqa: F401 - it fills the registry
from tilewise.nn.convert.explanation import explain
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.convert.swap import convert, revert

__all__ = ["convert", "explain", "register_lookalike", "revert"]
