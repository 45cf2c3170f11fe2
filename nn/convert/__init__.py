"""Moving an existing model onto Tilewise's kernels.

`registry` decides what each class becomes, `lookalikes` and `blocks` cover other libraries, `swap` converts and
reverts, and `explanation` reports.
"""

from tilewise.nn.convert import blocks, lookalikes  # noqa: F401 - they fill the registry
from tilewise.nn.convert.explanation import explain
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.convert.swap import convert, revert

__all__ = ["convert", "explain", "register_lookalike", "revert"]
