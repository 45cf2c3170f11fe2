"""Checkpoints and pickled models that version 0.1.0 wrote open whole."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from helpers import DEVICE
from released_models import BUILDERS
from tilewise import nn


@pytest.fixture
def released():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.load(Path(__file__).with_name("released.pt"), weights_only=False)


def check(model, released, name):
    torch.testing.assert_close(model.eval().to(DEVICE)(released["x"].to(DEVICE)).cpu(), released["outputs"][name])


@pytest.mark.parametrize("name", [*BUILDERS, "subclass", "hooked"])
def test_a_pickled_model(released, name):
    model = released["models"][name]
    assert not any(module.training or module._forward_pre_hooks for module in model.modules())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        check(other, released, name)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_checkpoint(released, name):
    model = BUILDERS[name]()
    model.load_state_dict(released["checkpoints"][name])
    check(model, released, name)
    assert repr(model) == repr(released["models"][name])


def test_a_pickled_lazy_model_that_never_ran(released):
    model = released["unused"]
    model.load_state_dict(released["checkpoints"]["lazy"])
    check(model, released, "lazy")


def test_an_empty_list_of_a_pickled_model_is_still_watched(released):
    model = released["models"]["lists"]
    model.later.append(nn.Linear(2, 2))
    assert next(iter(model.state_dict())) == "later.0.weight"
