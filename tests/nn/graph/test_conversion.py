"""`convert`, `revert` and `explain`, and other tools on a converted model."""

import copy
import functools
import importlib
import pickle
import random

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

from blocks import assert_same, block, fusions, pair
from helpers import DEVICE, names, needs_jit_trace, only_kernels, randn, run_python
from tilewise import convert, explain, nn, revert
from tilewise.kernels.runtime import recording
from tilewise.nn.graph import stock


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
    assert kinds(model) == before


def test_only_and_revert():
    def ours(model):
        return [entry.name for entry in explain(model).ours]

    model = mlp().append(nn.ReLU())
    before = [set(vars(layer)) for layer in model.modules()]
    assert ours(convert(model, only=torch.nn.Linear)) == ["0", "2", "3"]
    assert ours(revert(convert(model), only=[nn.Linear])) == ["1", "3"]
    assert [set(vars(layer)) for layer in revert(model).modules()] == before


def test_only_holds_inside_a_captured_block():
    model = convert(block(lambda s, x: s.norm(s.helper(x)).relu()))
    with recording() as launches:
        revert(model, only=torch.nn.LayerNorm)(randn(3, 4))
    assert names(launches) == ["pointer_matmul", "activate"]


@pytest.mark.filterwarnings("ignore")
def test_tools_that_ask_for_exact_classes():
    model = convert(mlp().cpu())
    model.apply(lambda m: type(m) is torch.nn.Linear and torch.nn.init.ones_(m.weight))
    assert model[0].weight.eq(1).all()
    if hasattr(torch.ao.quantization, "quantize_dynamic"):
        quantised, x = torch.ao.quantization.quantize_dynamic(model), torch.randn(3, 8)
        assert "Quantized" in repr(quantised[0])
        torch.testing.assert_close(quantised(x), torch.ao.quantization.quantize_dynamic(revert(model))(x))


def test_bad_arguments_raise_before_any_change():
    model = mlp()
    for only in ("Linear", [torch.nn.Linear, int], model[0]):
        with pytest.raises(TypeError, match="layer classes"):
            convert(model, only=only)
    assert not explain(model).ours
    for function in (convert, revert, explain):
        with pytest.raises(TypeError, match="got dict"):
            function({})


ARGUMENTS = {
    "Linear": (4, 3),
    "Conv": (4, 2, 1),
    "BatchNorm": (4,),
    "GroupNorm": (2, 4),
    "LayerNorm": (4,),
    "RMSNorm": (4,),
    "Pool": (2,),
    "Unfold": (2,),
    "Fold": (3, 2),
    "oftmax": (1,),
    "Unflatten": (1, (2, 2)),
}


@pytest.mark.parametrize("cls", sorted(stock.NAMESAKES, key=str), ids=lambda cls: cls.__name__)
def test_every_stock_layer_runs_alone(cls):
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
    assert launches or name in ("Dropout", "Identity", "Flatten", "Unflatten")


def test_subclasses_and_parametrisations_run_on_the_kernels_and_the_rest_is_explained():
    parametrised, patched = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    parametrize.register_parametrization(parametrised, "weight", torch.nn.Tanh())
    patched.forward = torch.sin
    theirs = torch.nn.Sequential(Scaled(8, 8), parametrised, patched, torch.nn.RReLU().eval()).to(DEVICE)
    ours = convert(copy.deepcopy(theirs))
    assert_same(ours, theirs, randn(3, 8))
    report = explain(ours)
    notes = {entry.name: entry.note for entry in report.left}
    assert {"0", "1"} <= {entry.name for entry in report.ours} and "replaced" in notes["2"] and "no such" in notes["3"]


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


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
def test_timm_s_batch_norm_follows_its_children(settings):
    from timm.layers import BatchNormAct2d

    theirs, x = BatchNormAct2d(3, **settings).to(DEVICE), randn(2, 3, 2, 2)
    ours = convert(copy.deepcopy(theirs))
    assert fusions(ours, x) == ["batch_norm + ReLU"]
    for change in (
        lambda layer: layer,
        lambda layer: layer.eval(),
        lambda layer: layer.act.register_forward_hook(lambda _, __, y: y + 1),
        lambda layer: setattr(layer, "drop", torch.nn.Softsign()),
        lambda layer: setattr(layer, "act", nn.Tanh()),
    ):
        change(ours), change(theirs)
        torch.testing.assert_close((ours(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_t5_s_last_layer_may_stay_in_float32():
    from transformers.models.t5.modeling_t5 import T5Config, T5DenseActDense, T5DenseGatedActDense

    for cls in (T5DenseActDense, T5DenseGatedActDense):
        block, x = cls(T5Config(d_model=8, d_ff=8)).to(DEVICE, torch.float16).eval(), randn(3, 8).half()
        block.wo.float()
        expected, seen = block(x), []
        torch.testing.assert_close(convert(block)(x), expected, rtol=0, atol=2e-3)
        with torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):  # noqa: B023
            block(x)
        assert set(seen) == set(block.modules())


def test_a_dispatch_mode_sees_the_same_work():
    counts = []
    for model in pair(lambda s, x: s.b(s.helper(x))):
        with FlopCounterMode(display=False) as counter:
            model(randn(3, 4)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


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


def test_a_converted_model_survives_copying_and_a_fresh_process(tmp_path):
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    model = torch.nn.Sequential(Conv1D(6, 8), NewGELUActivation(), torch.nn.Linear(6, 2)).to(DEVICE)
    x = randn(3, 8)
    expected = model(x)
    for other in (copy.deepcopy(convert(model)), pickle.loads(pickle.dumps(model))):
        torch.nn.init.zeros_(other[2].weight)
        with only_kernels():
            y = other(x)
        assert torch.equal(y[0], other[2].bias)
    (tmp_path / "model").write_bytes(pickle.dumps((model, x, expected)))
    script = (
        "import pickle, torch; model, x, y = pickle.load(open('model', 'rb'))\n"
        "torch.testing.assert_close(model(x), y)\n"
        "import tilewise; print(tilewise.explain(model, x).fused[0].kind)"
    )
    assert run_python("-c", script, cwd=tmp_path) == "Conv1D + NewGELUActivation + Linear\n"


def llama_norm(width=8):
    return imported("transformers.models.llama.modeling_llama.LlamaRMSNorm")(width)


def test_a_shallow_copy_runs_its_own_layers():
    model, x = convert(block(lambda s, x: s.helper(x))), randn(3, 4)
    replica = copy.copy(model)
    replica._modules = {**model._modules, "act": torch.nn.Softsign()}
    torch.testing.assert_close(replica(x), torch.nn.functional.softsign(model.a(x)))


def test_converting_runs_nothing():
    model, calls = block(lambda s, x: s.helper(x) * random.random()), []
    streams = torch.get_rng_state().tolist(), random.getstate()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)), recording() as launches:
        assert "has not been called" in explain(convert(model)).unfused[0].note
    assert not calls and not launches and streams == (torch.get_rng_state().tolist(), random.getstate())


@pytest.mark.parametrize("name", ["forward", "_conv_forward"])
def test_a_patch_is_seen_through_its_decorator(name, monkeypatch):
    method, theirs = getattr(torch.nn.Conv1d, name), torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1)).to(DEVICE)
    monkeypatch.setattr(torch.nn.Conv1d, name, functools.wraps(method)(lambda *args: 2 * method(*args)))
    assert_same(convert(copy.deepcopy(theirs)), theirs, randn(2, 1, 3))


def test_explain_knows_that_a_replaced_conv_forward_does_not_fuse():
    model = convert(torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1), torch.nn.ReLU()))
    assert explain(model).fused
    model[0]._conv_forward = torch.nn.functional.conv1d
    assert not explain(model).fused and "keeps it from fusing" in explain(model).ours[0].note


@pytest.mark.parametrize("steps", ["convert offload revert", "offload convert", "offload convert revert remove"])
def test_accelerate_s_offloading(steps):
    hooks = pytest.importorskip("accelerate.hooks")
    from accelerate import cpu_offload
    from torchvision.models.resnet import BasicBlock

    model, x = torch.nn.Sequential(BasicBlock(2, 2), mlp(), llama_norm()).to(DEVICE).eval(), randn(1, 2, 2, 8)
    expected = model(x)
    actions = {
        "convert": convert,
        "revert": revert,
        "offload": lambda model: cpu_offload(model, torch.device(DEVICE)),
        "remove": hooks.remove_hook_from_submodules,
    }
    for step in steps.split():
        actions[step](model)
    with recording() as launches, torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-3)
    assert ("revert" in steps) == (not launches)


def test_revert_reaches_a_forward_that_a_wrapper_holds():
    model, x = convert(mlp()), randn(3, 8)
    expected, held = model(x), model[0].forward
    model[0].forward = lambda x: held(x)
    with recording() as launches:
        torch.testing.assert_close(revert(model)(x), expected)
    assert not launches


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_passes_its_check():
    model, x = convert(mlp()), randn(5, 8)
    torch.testing.assert_close(torch.jit.trace(model, randn(3, 8))(x), model(x))


def test_symbolic_trace_gets_pytorch_s_graph():
    model, x = mlp().extend([torch.nn.BatchNorm1d(8)]).to(DEVICE), randn(3, 8)
    torch.testing.assert_close(torch.fx.symbolic_trace(convert(copy.deepcopy(model)))(x), model(x))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_model_has_every_gradient(strict):
    model, x = mlp().extend([torch.nn.LayerNorm(8), llama_norm()]).to(DEVICE), randn(3, 8)
    exported = torch.export.export(convert(copy.deepcopy(model)), (x,), strict=strict).module()
    for module in (model, exported):
        module(x).sin().sum().backward()
    torch.testing.assert_close(*({name: p.grad for name, p in m.named_parameters()} for m in (exported, model)))
