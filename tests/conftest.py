"""The tests run on a GPU if there is one, and otherwise in Triton's interpreter, with bounds checks."""

import gc
import os
import tempfile
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("TILEWISE_CHECK_BOUNDS", "1")
_tables = tempfile.TemporaryDirectory()  # the developer's own tuned winners must neither apply nor change
os.environ["TILEWISE_TABLES"] = _tables.name
gc.set_threshold(50_000)  # by default, collecting takes a tenth of the time
torch.set_num_threads(1)  # the tensors are small, and pytest-xdist already uses every core

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

import helpers
from tilewise.kernels.runtime import INTERPRETING, target_of, use_target

pytest_plugins = ["gpu_run"]


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    helpers.watched.clear()


@pytest.fixture
def runs_kernels():
    """For a test that PyTorch's reference would pass too: in the interpreter, it fails unless a kernel runs.

    It counts inside Triton, because `recording` would switch replay off.
    """
    if not INTERPRETING:
        yield
        return
    from triton.runtime.interpreter import GridExecutor

    with mock.patch.object(GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__) as launch:
        yield
    assert launch.called, "no kernel ran"


@pytest.fixture
def small_card():
    """The card at hand with three SMs, so that small problems make persistent programs loop."""
    with use_target(target_of(torch.empty(0, device=helpers.DEVICE))._replace(sm_count=3)):
        yield
