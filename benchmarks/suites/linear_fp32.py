"""The linear layer at PyTorch's default precision, where cuBLAS leaves the tensor cores idle."""

from dataclasses import replace
from functools import partial

import torch

from tilewise.benchmarks.declare import Goal, Provider
from tilewise.benchmarks.suites import linear
from tilewise.kernels.runtime import allowing_tf32

tf32 = partial(allowing_tf32, matmul=True)

suite = replace(
    linear.suite,
    name="linear-fp32",
    description="A linear layer with bias, at full float32 accuracy. Cases are rows x out x in. "
    "eager-tf32 keeps 11 bits of each operand, so it is shown but is no baseline.",
    providers={
        **linear.suite.providers,
        "eager-tf32": Provider(torch.nn.functional.linear, context=tf32, gpu_only=True, tolerance=5e-3),
    },
    cases=[
        *linear.cases(torch.float32),
        # Large enough for the product to move to tensor cores.
        linear.cases(torch.float32)[0].with_("split 128x128x128", role="small", rows=128, out=128, features=128),
    ],
    goals=[
        Goal("2x the best baseline", 2.0),
        Goal("3x the best baseline", 3.0),
        Goal("as accurate: at most twice eager's error", 0.5, against="eager", of="error"),
    ],
)
