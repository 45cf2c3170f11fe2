"""`convert`, `revert`, `explain` and the registry of look-alikes."""

import copy
import importlib
import pickle

import pytest
import torch
from torch.nn.utils import parametrize

import tilewise
from helpers import DEVICE, only_kernels, randn, run_python
from tilewise import convert, explain, nn, revert
from tilewise.kernels.runtime import recording
from tilewise.nn.convert import blocks, lookalikes, registry


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)).to(DEVICE)


def kinds(model):
    return [type(layer) for layer in model.modules()]


def imported(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def test_convert_changes_nothing_but_the_kernels():
    model, x, calls = mlp(), randn(3, 8), []
    model[2].weight = model[0].weight
    model.register_forward_hook(lambda *_: calls.append(1))
    expected, keys, parameters, before = model(x), list(model.state_dict()), list(model.parameters()), kinds(model)
    assert convert(convert(model)) is model
    with only_kernels() as launches:
        y = model(x)
    torch.testing.assert_close(y, expected)
    assert len(launches) == 2 and len(calls) == 2 and list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and model[2].weight is model[0].weight
    assert all(map(issubclass, kinds(model), before))


def test_revert_restores_only_what_was_converted():
    model = mlp().append(nn.ReLU())
    before = kinds(model), [set(vars(layer)) for layer in model.modules()]
    assert kinds(convert(model, only=torch.nn.Linear))[:3] == [torch.nn.Sequential, nn.Linear, torch.nn.GELU]
    assert kinds(revert(convert(model), only=[nn.Linear]))[:3] == [nn.Sequential, torch.nn.Linear, nn.GELU]
    assert (kinds(revert(model)), [set(vars(layer)) for layer in model.modules()]) == before


def test_bad_arguments_raise_before_any_change():
    model = mlp()
    for only in ("Linear", [torch.nn.Linear, int], model[0]):
        with pytest.raises(TypeError, match="layer classes"):
            convert(model, only=only)
    assert kinds(model) == kinds(mlp())
    for function in (convert, revert, explain):
        with pytest.raises(TypeError, match="got dict"):
            function({})
    for arguments in (("Short", "relu"), (Scaled, torch.nn.Linear), (Scaled, torch.relu)):
        with pytest.raises(TypeError, match="must be"):
            tilewise.register_lookalike(*arguments)


ARGUMENTS = {
    "Linear": (4, 3),
    "Conv": (4, 2, 1),
    "LazyConv": (2, 1),
    "LazyLinear": (3,),
    "BatchNorm": (4,),
    "LayerNorm": (4,),
    "RMSNorm": (4,),
    "Pool": (2,),
    "Unfold": (2,),
    "Fold": (3, 2),
    "oftmax": (1,),
    "Sequential": (torch.nn.Tanh(),),
}


@pytest.mark.parametrize("cls", registry.namesakes(), ids=lambda cls: cls.__name__)
def test_every_namesake_works_without_our_init(cls):
    name = cls.__name__
    arguments = ARGUMENTS.get(max((key for key in ARGUMENTS if key in name), key=len, default=None), ())
    x = randn(2, 4, *[4] * (int(name[-2]) if name[-2].isdigit() else {"Fold": 1, "Unfold": 2}.get(name, 0)))
    inputs = (x, torch.tensor([1, 3], device=DEVICE)) if "Loss" in name else (x,)
    theirs = cls(*copy.deepcopy(arguments)).to(DEVICE).eval()
    ours = convert(copy.deepcopy(theirs))
    with recording() as launches, torch.backends.cudnn.flags(allow_tf32=False):
        y = ours(*inputs)
        theirs.load_state_dict(ours.state_dict())
        torch.testing.assert_close(y, theirs(*inputs))
    assert isinstance(ours, nn.Module) and (launches or "Dropout" in name)
    assert repr(revert(ours)).split("(")[0] == type(theirs).__name__ and type(ours) is type(theirs)


def test_what_may_behave_differently_is_left_and_explained():
    parametrised, patched, decorated = (torch.nn.Linear(8, 8) for _ in range(3))
    parametrize.register_parametrization(parametrised, "weight", torch.nn.Identity())
    patched.forward = torch.sin
    decorated.activation = "relu"
    layers = [Scaled(8, 8), parametrised, patched, decorated, torch.nn.MultiheadAttention(8, 2), torch.nn.PReLU()]
    before = list(map(type, layers))
    notes = {entry.name: entry.note for entry in explain(convert(torch.nn.ModuleList(layers))).left}
    assert list(map(type, layers)) == before
    words = {"0": "subclass of Linear", "1": "parametrised", "2": "replaced", "3": "'activation'", "4": "bypasses"}
    assert all(word in notes[name] for name, word in {**words, "4.out_proj": "directly", "5": "no such"}.items())


def test_explain_follows_the_state_of_the_model():
    model = torch.nn.Sequential(mlp(), torch.nn.Flatten(), nn.Residual(nn.Linear(8, 8)), torch.nn.ReLU()).to(DEVICE)
    assert {entry.note for entry in explain(model).left} == {"not converted"}
    report = explain(convert(model))
    assert [entry[:2] for entry in report.fused] == [("0.0", "Linear + GELU + Linear"), ("2.0", "Linear + sum + ReLU")]
    assert [entry.name for entry in report.ours] == ["0.0", "0.1", "0.2", "2.0", "3"] and not report.left
    assert "  3 x Linear (*.*)" in str(report)
    model[0][1].register_forward_hook(print)
    report = explain(model)
    assert len(report.fused) == 1 and "hook" in report.ours[1].note
    assert "This holds on a GPU" not in str(report)
    elsewhere = explain(model.to("meta"))
    assert elsewhere.ours == report.ours and "The model is on meta, where PyTorch runs every layer" in str(elsewhere)
    model[0][0].weight = torch.nn.Parameter(model[0][0].weight.cfloat())
    assert "reference for a complex64 Parameter" in explain(model).left[0].note


@pytest.mark.parametrize("name", lookalikes.ACTIVATIONS)
def test_lookalike_activations(name):
    layer, x = imported(name)(), 3 * randn(50, dtype=torch.float64)
    expected = layer(x)
    with only_kernels():
        y = convert(layer)(x)
    torch.testing.assert_close(y, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", [*(f"{family}RMSNorm" for family in lookalikes.LLAMAS), "timm.layers.norm.LayerNorm"])
def test_lookalike_norms(name):
    layer, x = imported(name)(8, eps=0.1).to(DEVICE), randn(3, 8)
    torch.nn.init.normal_(layer.weight)
    expected = layer(x)
    with only_kernels():
        y = convert(layer)(x)
    torch.testing.assert_close(y, expected)
    if "RMS" in name:
        assert layer(x.bfloat16()).dtype == torch.float32
        with torch.autocast(DEVICE, torch.bfloat16):
            assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_timm_subclasses_are_left():
    from timm.layers import BatchNormAct2d, LayerNorm2d

    model = convert(torch.nn.Sequential(BatchNormAct2d(4), LayerNorm2d(4)))
    assert list(map(type, model)) == [BatchNormAct2d, LayerNorm2d]


def test_every_listed_class_exists_and_is_as_we_know_it():
    for name in lookalikes.SEQUENTIALS:
        assert imported(name).forward is torch.nn.Sequential.forward
    for name, block in blocks.BLOCKS.items():
        assert block.refusal(object.__new__(imported(name))) is None, name


def test_a_block_whose_forward_has_changed_is_left():
    class Changed(torch.nn.Module):
        def forward(self, x):
            return self.scale * self.intermediate_act_fn(self.dense(x))

    tilewise.register_lookalike(Changed, blocks.BertIntermediate)
    layer = convert(Changed())
    assert type(layer) is Changed and "not the one" in explain(layer).left[0].note


def test_code_that_was_patched_in_is_not_converted_away(monkeypatch):
    from torchvision.models import ResNet

    resnet = object.__new__(ResNet)
    torch.nn.Module.__init__(resnet)
    resnet._forward_impl = torch.sin
    monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: x.cos())
    x = randn(3)
    assert torch.equal(convert(torch.nn.Sequential(resnet, torch.nn.GELU()))(x), x.sin().cos())


def test_a_converted_layer_treats_lists_as_its_original_does():
    model = convert(mlp())
    keys = list(model.state_dict())
    model.teacher, model[0].log = [mlp()], []
    assert list(model.state_dict()) == keys and explain(model).fused


def test_relu6_follows_its_bounds():
    layer, x = torch.nn.ReLU6(), 4 * randn(20)
    layer.max_val = 1.0
    assert torch.equal(convert(layer)(x), x.clamp(0, 1))


def test_users_can_register_their_own():
    class Leaky(torch.nn.Module):
        def forward(self, x):
            return torch.where(x > 0, x, 0.3 * x)

    class Dense(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = torch.nn.Parameter(randn(8, 5))

        def forward(self, x):
            return x @ self.kernel

    class OnTilewise(nn.linear.Affine):
        def operands(self):
            return self.kernel.T, None

    tilewise.register_lookalike(Leaky, tilewise.activations.leaky_relu.with_(negative_slope=0.3))
    tilewise.register_lookalike(f"{Dense.__module__}.{Dense.__qualname__}", OnTilewise)
    model, x = torch.nn.Sequential(Dense(), Leaky()), randn(3, 8)
    expected = model(x)
    with only_kernels() as launches:
        y = convert(model)(x)
    torch.testing.assert_close(y, expected)
    assert len(launches) == 1 and type(convert(Dense())) is type(model[0]) and type(revert(model)[0]) is Dense


def test_a_converted_model_survives_copying_and_a_fresh_process(tmp_path):
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    model = torch.nn.Sequential(Conv1D(6, 8), NewGELUActivation(), torch.nn.Linear(6, 2)).to(DEVICE)
    x, before = randn(3, 8), kinds(model)
    expected = model(x)
    other = copy.deepcopy(convert(model))
    assert kinds(other) == kinds(model) and kinds(revert(other)) == before
    (tmp_path / "model").write_bytes(pickle.dumps((model, x, expected)))
    script = (
        "import pickle, torch; model, x, y = pickle.load(open('model', 'rb'))\n"
        "torch.testing.assert_close(model(x), y)\n"
        "import tilewise; print(tilewise.explain(model).fused[0].kind)"
    )
    assert run_python("-c", script, cwd=tmp_path) == "Conv1D + NewGELUActivation + Linear\n"
