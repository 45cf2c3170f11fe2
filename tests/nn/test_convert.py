"""`convert`, `revert`, `explain` and the registry of look-alikes."""

import copy
import functools
import importlib
import itertools
import pickle
import random

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from helpers import DEVICE, needs_jit_trace, only_kernels, randn, run_python
from tilewise import convert, explain, nn, revert
from tilewise.kernels.runtime import recording
from tilewise.kernels.runtime.internals import FakeTensorMode
from tilewise.nn.convert import lookalikes, registry
from tilewise.nn.fusion import FORK, JOIN, Chain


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
    "GroupNorm": (2, 4),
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
    layers = [Scaled(8, 8), parametrised, patched, decorated, torch.nn.RReLU()]
    before = list(map(type, layers))
    notes = {entry.name: entry.note for entry in explain(convert(torch.nn.ModuleList(layers))).left}
    assert list(map(type, layers)) == before
    words = {"0": "subclass of Linear", "1": "parametrised", "2": "replaced", "3": "'activation'", "4": "no such"}
    assert all(word in notes[name] for name, word in words.items())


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
    convert(layer)
    with only_kernels():
        y = layer(x)
    torch.testing.assert_close(y, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", [*lookalikes.RMS_NORMS, "timm.layers.norm.LayerNorm"])
def test_lookalike_norms(name):
    layer, x = imported(name)(8, eps=0.1).to(DEVICE), randn(3, 8)
    torch.nn.init.normal_(layer.weight)
    expected = layer(x)
    convert(layer)
    with only_kernels(allow=["add"] if "gemma" in name else []):  # 1 + weight
        y = layer(x)
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("name", lookalikes.RMS_NORMS)
def test_rms_norms_keep_their_own_rules_for_dtypes(name):
    dtypes = torch.float32, torch.bfloat16
    for weight_dtype in dtypes:
        theirs = imported(name)(8).to(DEVICE, weight_dtype)
        torch.nn.init.normal_(theirs.weight)
        ours = convert(copy.deepcopy(theirs))
        for dtype, lowers in itertools.product(dtypes, (False, True)):
            x = randn(3, 8).to(dtype)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=lowers):
                torch.testing.assert_close(ours(x), theirs(x), rtol=2**-6, atol=0)


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
def test_timm_s_batch_norm_follows_its_children(settings):
    from timm.layers import BatchNormAct2d

    theirs, x = BatchNormAct2d(3, **settings).to(DEVICE), randn(2, 3, 2, 2)
    ours = convert(copy.deepcopy(theirs))
    assert [entry[:2] for entry in explain(ours).fused] == [("(model)", "BatchNormAct2d + ReLU")]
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
        assert isinstance(block, Chain) and set(seen) == set(block.modules())


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: FlopCounterMode(display=False)])
def test_dispatch_modes_do_not_see_the_probe(mode):
    from timm.layers import BatchNormAct2d

    with mode() as watching:
        layers = imported("transformers.pytorch_utils.Conv1D")(8, 8), llama_norm(), BatchNormAct2d(4)
        assert all(isinstance(convert(layer), nn.Module) for layer in layers)
    assert isinstance(watching, FakeTensorMode) or watching.get_total_flops() == 0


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
    convert(model)
    with only_kernels() as launches:
        y = model(x)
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


def llama_norm(width=8):
    return imported("transformers.models.llama.modeling_llama.LlamaRMSNorm")(width)


def normalised(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.weight * normalised(x, self.variance_epsilon)


CHANGED_NORMS = {
    "1 + weight": lambda self, x: (1 + self.weight) * normalised(x, self.variance_epsilon),
    "another epsilon": lambda self, x: self.weight * normalised(x, 2 * self.variance_epsilon),
    "clamped": lambda self, x: self.weight * normalised(x.clamp(-65504, 65504), self.variance_epsilon),
    "frozen": lambda self, x: self.weight.detach() * normalised(x, self.variance_epsilon),
    "only in eval": lambda self, x: self.weight * normalised(x, self.variance_epsilon) * (1 if self.training else 2),
    "counting": counting,
}


@pytest.mark.parametrize("change", CHANGED_NORMS)
def test_a_lookalike_that_computes_something_else_is_left(change, monkeypatch):
    layer = llama_norm()
    cls = type(layer)
    monkeypatch.setattr(cls, "forward", CHANGED_NORMS[change])
    assert type(convert(layer)) is cls and "a probe found" in explain(layer).left[0].note
    assert not hasattr(layer, "calls")


def test_a_wrong_registration_is_left():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.drop, self.act = torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.Dropout(), torch.nn.ReLU()

        def forward(self, x):
            return self.act(x + self.drop(self.conv(x)))

    class Right(Chain):
        def data_flow(self):
            return FORK, self.conv, self.drop, JOIN, self.act

    class Wrong(Chain):
        def data_flow(self):
            return FORK, self.conv, self.drop, self.act, JOIN

    class Exact(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.gelu(x)

    for cls, right, wrong in ((Block, Right, Wrong), (Exact, "gelu", "gelu_tanh")):
        tilewise.register_lookalike(cls, wrong)
        assert type(convert(cls())) is cls
        tilewise.register_lookalike(cls, right)
        assert type(convert(cls())) is not cls


def test_a_lookalike_may_give_the_probe_its_inputs():
    class Lookup(torch.nn.Embedding):
        pass

    class Indexed(nn.Module):
        def forward(self, tokens):
            return self.weight[tokens]

    class WithExample(Indexed):
        @staticmethod
        def example_inputs(layer):
            return [torch.arange(layer.num_embeddings)]

    tilewise.register_lookalike(Lookup, Indexed)
    assert "example_inputs" in explain(convert(Lookup(5, 4))).left[0].note
    tilewise.register_lookalike(Lookup, WithExample)
    assert isinstance(convert(Lookup(5, 4)), WithExample)


def test_an_activation_is_probed_again_when_its_settings_change():
    layer, x = convert(imported("transformers.activations.GELUActivation")()), randn(8)
    layer.act = layer._gelu_python
    assert isinstance(layer, nn.Module)
    layer.act = torch.sin
    assert torch.equal(layer(x), x.sin())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast(DEVICE)])
def test_converting_leaves_no_trace(mode):
    from torchvision.models.resnet import BasicBlock

    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x):
            return self.norm(x) + random.random() * torch.rand(())

    class Twin(nn.Module):
        forward = Noisy.forward

    tilewise.register_lookalike(Noisy, Twin)
    model, calls = torch.nn.ModuleList([llama_norm(), BasicBlock(4, 4), Noisy()]).to(DEVICE), []
    for layer in model.modules():
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
    for parameter in model.parameters():
        parameter.register_hook(calls.append)
    state, streams = copy.deepcopy(model.state_dict()), (torch.get_rng_state().tolist(), random.getstate())
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)), mode():
        with recording() as launches:
            explain(convert(model))
    assert all(isinstance(layer, nn.Module) for layer in model) and not calls and not launches
    assert streams == (torch.get_rng_state().tolist(), random.getstate())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_layers_too_large_for_any_memory_convert_on_meta():
    with torch.device("meta"):
        layers = imported("transformers.pytorch_utils.Conv1D")(2**21, 2**20), llama_norm(2**40)
        assert all(isinstance(convert(layer), nn.Module) for layer in layers)


@pytest.mark.parametrize("name", ["forward", "_conv_forward"])
def test_a_patch_is_seen_through_its_decorator(name, monkeypatch):
    method = getattr(torch.nn.Conv1d, name)
    monkeypatch.setattr(torch.nn.Conv1d, name, functools.wraps(method)(lambda *args: 2 * method(*args)))
    assert f"its class's {name}" in explain(convert(torch.nn.Conv1d(1, 1, 1))).left[0].note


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
    expected, before = model(x), kinds(model)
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
    assert (kinds(model) == before) == ("revert" in steps) == (not launches)


def test_revert_leaves_a_layer_whose_forward_a_wrapper_holds():
    model, x = convert(mlp()), randn(3, 8)
    expected, captured = model(x), model[0].forward
    model[0].forward = lambda x: captured(x)
    with pytest.warns(UserWarning, match="left 1 layers converted, such as 0"):
        torch.testing.assert_close(revert(model)(x), expected)
    model[0].forward = captured  # as a tool that takes its wrapper away
    torch.testing.assert_close(revert(model)(x), expected)
    assert kinds(model) == kinds(mlp()) and "forward" not in vars(model[0])


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_passes_its_check():
    model, x = convert(mlp()), randn(5, 8)
    torch.testing.assert_close(torch.jit.trace(model, randn(3, 8))(x), model(x))


def test_fx_says_to_revert():
    for model in (mlp(), torch.nn.Sequential(torch.nn.BatchNorm2d(2)), torch.nn.Sequential(llama_norm())):
        with pytest.raises(TypeError, match="revert"):
            torch.fx.symbolic_trace(convert(model))
        assert isinstance(torch.fx.symbolic_trace(revert(model)), torch.fx.GraphModule)


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_model_has_every_gradient(strict):
    model, x = mlp().extend([torch.nn.LayerNorm(8), llama_norm()]).to(DEVICE), randn(3, 8)
    exported = torch.export.export(convert(copy.deepcopy(model)), (x,), strict=strict).module()
    for module in (model, exported):
        module(x).sin().sum().backward()
    torch.testing.assert_close(*({name: p.grad for name, p in m.named_parameters()} for m in (exported, model)))
