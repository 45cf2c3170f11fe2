"""A pickle names a function or class by the module that defined it. This finds those that have moved since 0.1.0.

Importing an old module imports `tilewise` first, so a process that only calls `torch.load` finds them too.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Where the names are now, and the modules that they were in, all within `tilewise`.
_MOVES = {
    "nn": ["nn.containers", "nn.dropout", "nn.pooling", "nn.probability", "nn.shapes"],
    "nn.registration": ["nn.stand_ins"],
    "nn.graph.conversion": ["nn.convert.swap"],
    "nn.graph.explanation": ["nn.convert.explanation"],
    "nn.graph.pickles": [
        f"nn.convert.{name}"
        for name in "attention blocks lookalikes loss multihead redirect registry rotary scaling".split()
    ],
    "nn.linear": ["nn.fusion"],
    "nn.functional": [
        "autograd.conv_folding",
        "autograd.dropout",
        "autograd.linear",
        "autograd.mlp",
        "autograd.normalization",
        "autograd.pooling",
        "autograd.probability",
    ],
    "autograd.activation": ["kernels.activation.definition"],
    "kernels.cast.op": ["kernels.cast"],
    "kernels.protocol.spec": ["kernels.spec"],
    "kernels": [
        "kernels.fused",
        "kernels.convolution.folding",
        "kernels.convolution.functions",
        "kernels.matmul.linear",
        "kernels.normalization.definition",
        "kernels.normalization.operators",
        "kernels.pointwise.activation",
        "kernels.pointwise.arithmetic",
        "kernels.pointwise.dropout",
        "kernels.pointwise.sum_to",
        "kernels.pooling.launcher",
        "kernels.probability.cross_entropy",
        "kernels.probability.softmax",
    ],
    "benchmarks": ["benchmarks.results", "benchmarks.runner", "benchmarks.tuning.run"],
}
_HOMES = {f"tilewise.{old}": f"tilewise.{new}" for new, olds in _MOVES.items() for old in olds}
_RENAMED = {"Gradients": "AffineGradients"}


class _OldModules(MetaPathFinder, Loader):
    """Makes an old module, or an old package above one, when nothing else has found it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in _HOMES)
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _HOMES:
            _forward(module)


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_look_up, module.__name__)


def _look_up(old: str, name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(f"module {old!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[old]), _RENAMED.get(name, name))


def install() -> None:
    sys.meta_path.append(_OldModules())
    for old in _HOMES.keys() & sys.modules.keys():  # it lives on, without some of its names
        _forward(sys.modules[old])
