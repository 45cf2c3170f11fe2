"""`allowing_tf32` works however the program has set PyTorch's flags, and leaves them as they were."""

from contextlib import nullcontext

import pytest
import torch

from tilewise.benchmarks.suites import conv, models
from tilewise.kernels.runtime import allowing_tf32, tf32_allowed

backends = torch.backends
WAYS = {
    "not at all": lambda: None,
    "conv": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "older conv": lambda: torch._C._set_cudnn_allow_tf32(False),
    "older matmul": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.fixture(params=WAYS, autouse=True)
def _flags_set(request):
    with backends.flags(), allowing_tf32():
        WAYS[request.param]()
        yield
        torch._C._set_cudnn_allow_tf32(True)
        torch.set_float32_matmul_precision("highest")


def flags():
    """What every flag reads, now and after a later change of the root, which some of them inherit."""
    found = []
    for root in (nullcontext(), backends.flags("ieee"), backends.flags("tf32")):
        with root:
            leaves = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
            found += [leaf.fp32_precision for leaf in leaves]
            for older in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
                try:
                    found.append(older())
                except RuntimeError:
                    found.append("raises")
    return found


@pytest.mark.parametrize("allowed", [False, True])
def test_both_sets_of_flags_follow_and_return(allowed):
    before = flags()
    with allowing_tf32(matmul=allowed, conv=allowed):
        older = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        assert {tf32_allowed("matmul"), tf32_allowed("conv"), *older} == {allowed}
    assert flags() == before


def test_the_suites_set_their_precision():
    before = flags()
    with conv.best_cudnn(conv.suite.cases[0]):
        assert tf32_allowed("conv") and backends.cudnn.benchmark
    with models.precision_of(next(case for case in models.suite.cases if case.role == "small")):
        assert not tf32_allowed("conv") and not tf32_allowed("matmul")
    assert flags() == before
