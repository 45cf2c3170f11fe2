"""Checkpoints and pickled models that version 0.1.0 wrote open whole."""

import copy
import pickle
import pkgutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tilewise
from helpers import DEVICE, run_python
from released_models import BUILDERS, Scales
from tilewise import nn
from tilewise.nn import functional as F
from tilewise.nn.checkpoint import PlainKeysPlanner


@pytest.fixture
def released():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.load(Path(__file__).with_name("released.pt"), weights_only=False)


def check(model, released, name):
    torch.testing.assert_close(model.eval().to(DEVICE)(released["x"].to(DEVICE)).cpu(), released["outputs"][name])


@pytest.mark.parametrize("name", [*BUILDERS, "subclass", "hooked", "functions", "scales", "added to"])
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


@pytest.mark.parametrize("name", ["block", "sequential", "encoder"])
def test_a_converted_model_of_format_2_is_still_converted(name):
    released = torch.load(Path(__file__).with_name("released_converted.pt"), weights_only=False)
    model = released["models"][name]
    assert not any(type(layer).__module__.startswith("tilewise") for layer in model.modules())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
            check(other, released, name)
    assert "Linear" in {entry.kind for entry in tilewise.explain(model).ours}


def test_a_pickled_lazy_model_that_never_ran(released):
    model = released["unused"]
    model.load_state_dict(released["checkpoints"]["lazy"])
    check(model, released, "lazy")


def test_an_empty_list_of_a_pickled_model_is_still_watched(released):
    model = released["models"]["lists"]
    model.later.append(nn.Linear(2, 2))
    assert next(iter(model.state_dict())) == "later.0.weight"


def test_what_was_added_to_a_pickled_layer_is_where_it_was(released):
    model = released["models"]["added to"]
    model.steps += 1
    assert model.loss is F.cross_entropy and model.steps == 2 and model.squash(-model.steps) == -1


def test_every_public_name_that_was_pickled_by_reference(released):
    del released["names"]["tilewise:register_lookalike"]  # it is gone, and no model holds it
    found = {name: pickle.loads(pickled) for name, pickled in released["names"].items()}
    assert issubclass(tilewise.Activation, found.pop("tilewise:Activation"))  # these two have a level 1 namesake
    assert found.pop("tilewise:registered_activations")() == tilewise.registered_activations()
    assert found.pop("tilewise.kernels:Gradients") is tilewise.kernels.AffineGradients
    assert len(found) > 150 and found == {name: pkgutil.resolve_name(name) for name in found}


def test_a_moved_name_opens_before_tilewise_is_imported(released):
    pickled = released["names"]["tilewise.kernels:dropout"]
    assert run_python("-c", f"import pickle; print(pickle.loads({pickled!r}).__name__)").split() == ["dropout"]


@pytest.mark.filterwarnings("ignore:.*single process")
def test_a_distributed_checkpoint_with_its_optimiser(released, tmp_path):
    by_position, by_name = released["optimisers"]["layers"]
    state = {"model": released["checkpoints"]["layers"], "optimiser": by_name}
    for folder in (tmp_path / "old keys", tmp_path / "new keys"):
        dcp.save(state, checkpoint_id=folder)
        model = BUILDERS["layers"]()
        optimiser = torch.optim.Adam(model.parameters())
        state["model"], state["optimiser"] = get_state_dict(model, optimiser)
        dcp.load(state, checkpoint_id=folder, planner=PlainKeysPlanner())
        set_state_dict(model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
        torch.testing.assert_close(optimiser.state_dict()["state"], by_position["state"], rtol=0, atol=0)
        assert optimiser.param_groups[0]["lr"] == 0
        check(copy.deepcopy(model), released, "layers")


@pytest.mark.filterwarnings("error")
def test_an_optimiser_of_a_dict_of_parameters_is_not_misled_in_silence(released):
    checkpoint, (by_position, by_name) = released["checkpoints"]["scales"], released["optimisers"]["scales"]
    with pytest.warns(UserWarning, match="OrderedDict"):
        Scales().load_state_dict(checkpoint)
    Scales().load_state_dict(Scales().state_dict())
    for model in (Scales(OrderedDict), released["models"]["scales"]):
        model.load_state_dict(checkpoint)
        optimiser = torch.optim.Adam(model.parameters())
        optimiser.load_state_dict(by_position)
        paired = {name: optimiser.state[parameter] for name, parameter in model.named_parameters()}
        torch.testing.assert_close(paired, by_name["state"])
