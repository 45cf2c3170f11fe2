"""A layer built with `activation=` does not pass for its plain namesake, which other tools find inside it."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import fuse_conv_bn_eval, parametrizations

import tilewise
from helpers import DEVICE, only_kernels, randn
from tilewise import nn

LAYERS = [
    ("Linear", (3, 3), (2, 3)),
    ("LazyLinear", (3,), (2, 3)),
    ("LayerNorm", (3,), (2, 3)),
    ("RMSNorm", (3,), (2, 3)),
    *((f"BatchNorm{n}d", (2,), (2, 2, *[2] * n)) for n in (1, 2, 3)),
    *((f"{kind}{n}d", (2, 2, 1), (1, 2, *[2] * n)) for kind in ("Conv", "ConvTranspose") for n in (1, 2, 3)),
    *((f"Lazy{kind}{n}d", (2, 1), (1, 2, *[2] * n)) for kind in ("Conv", "ConvTranspose") for n in (1, 2, 3)),
]


def linear(activation="relu"):
    return nn.Linear(4, 4, device=DEVICE, activation=activation)


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS)
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_the_plain_layer_is_inside(name, arguments, shape):
    namesake = getattr(torch.nn, name)
    ours = getattr(nn, name)(*arguments, device=DEVICE, activation="tanh")
    assert [module for module in ours.modules() if isinstance(module, namesake)] == [ours.layer]
    assert isinstance(getattr(nn, name)(*arguments, activation=None), namesake)
    theirs, x, r = namesake(*arguments, device=DEVICE), randn(*shape), randn(*shape)
    expected = (theirs(x) + r).tanh()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x, residual=r), expected)
    assert ours.weight is ours.layer.weight


def test_it_is_one_kernel_alone_and_part_of_an_mlp():
    layer, x = linear(), randn(3, 4)
    with only_kernels() as launches:
        layer(x, residual=x)
    assert len(launches) == 1
    assert tilewise.explain(nn.Sequential(layer, linear(None))).fused[0].kind == "Linear + Activate + Linear"


def test_a_glu_with_another_activation_is_no_glu():
    layer, x = nn.GLU(0, activation="silu"), randn(4, 3)
    assert not isinstance(layer, torch.nn.GLU) and type(nn.GLU(activation="sigmoid")) is nn.GLU
    torch.testing.assert_close(layer(x), x[:2] * torch.nn.functional.silu(x[2:]))


@pytest.mark.parametrize("targets", ["all-linear", ["0.layer"]])
def test_lora_gives_the_same_merged_and_not(targets):
    peft = pytest.importorskip("peft")
    model, x = nn.Sequential(linear()), randn(8, 4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    expected = torch.nn.functional.linear(
        x, model[0].weight + model[0].layer.get_delta_weight("default"), model[0].bias
    )
    torch.testing.assert_close(adapted(x), expected.relu())
    torch.testing.assert_close(model[0](x, residual=x), (expected + x).relu())
    torch.testing.assert_close(adapted.merge_and_unload()(x), expected.relu())


def test_folding_a_norm_cannot_drop_or_move_an_activation():
    conv, norm = (nn.Conv1d(2, 2, 1, activation="relu").eval(), nn.BatchNorm1d(2, activation="relu").eval())
    for pair in ((conv.layer, norm), (conv, norm.layer)):
        with pytest.raises(AttributeError, match=r"plain \.layer inside"):
            fuse_conv_bn_eval(*pair)
    norm.layer.running_mean.normal_()
    folded, x = nn.Activated(fuse_conv_bn_eval(conv.layer, norm.layer), norm.activation).to(DEVICE), randn(3, 2, 4)
    torch.testing.assert_close(folded(x), norm.to(DEVICE)(conv.to(DEVICE).layer(x)))


def test_sync_batch_norm_keeps_the_activation_and_the_residual():
    model, x = nn.BatchNorm1d(3, device=DEVICE, activation="relu").eval(), randn(4, 3)
    expected = model(x, residual=x)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model.layer) is torch.nn.SyncBatchNorm
    torch.testing.assert_close(model(x, residual=x), expected)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_keeps_the_activation():
    model, x = nn.Activated(torch.nn.Linear(4, 4), "relu"), torch.randn(8, 4)
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert type(quantised.layer) is torch.ao.nn.quantized.dynamic.Linear
    torch.testing.assert_close(quantised(x), model(x), atol=0.05, rtol=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, torch.nn.utils.weight_norm])
def test_weight_norm_takes_the_plain_layer(weight_norm):
    layer, x = linear(), randn(3, 4)
    weight = layer.weight.detach().clone()
    weight_norm(layer.layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter *= 2
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, 2 * weight, layer.bias).relu())


def test_hooks_see_each_part():
    layer, x, seen = linear(), randn(3, 4), []
    for module in (layer.layer, layer.activate, layer):
        with module.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            nn.Sequential(layer)(x)
    plain = torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(seen, [plain, plain.relu(), plain.relu()])


def test_settings_and_the_activation_may_be_assigned():
    norm, x = nn.BatchNorm1d(3, device=DEVICE, activation="relu"), randn(4, 3)
    norm.momentum, norm.activation = 1.0, "tanh"
    with torch.no_grad():
        norm.weight *= 2
    plain = 2 * torch.nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close((norm(x), norm.layer.running_mean), (plain.tanh(), x.mean(0)))
    with pytest.raises(TypeError, match="got GELU"):
        norm.activation = nn.GELU()
    norm.activation = None
    torch.testing.assert_close(norm(x), plain)


def test_a_norm_is_frozen_and_reset_through_the_outer_layer():
    norm, x = nn.BatchNorm1d(3, device=DEVICE, activation="relu"), randn(4, 3) + 5
    norm.training = False
    torch.testing.assert_close(norm(x), x.relu(), rtol=1e-4, atol=0)
    assert not norm.training and not norm.layer.running_mean.any()
    norm.training = True
    norm(x)
    assert norm.layer.running_mean.all()
    torch.nn.init.zeros_(norm.weight)
    norm.reset_parameters()
    assert norm.weight.all() and not norm.layer.running_mean.any()
    with pytest.raises(AttributeError, match=r"plain \.layer inside"):
        norm.register_buffer("running_mean", None)


@pytest.mark.parametrize(("name", "arguments", "_"), LAYERS)
def test_no_attribute_of_the_plain_layer_is_assigned_in_vain(name, arguments, _):
    ours, value = getattr(nn, name)(*arguments, activation="relu"), object()
    for attribute in [key for key in vars(ours.layer) if not key.startswith("_")]:
        setattr(ours, attribute, value)
        assert getattr(ours.layer, attribute) is getattr(ours, attribute) is value
    for attribute in (*ours.layer._parameters, *ours.layer._buffers):
        with pytest.raises(AttributeError, match=r"plain \.layer inside"):
            setattr(ours, attribute, value)


def test_a_subclass_keeps_its_members_and_a_tool_its_notes():
    class Scaled(nn.Linear):
        scale = 1

        def scaled(self):
            return self.scale * self.weight

    layer = Scaled(2, 2, activation="relu")
    layer.scale = 3
    layer.apply(lambda module: setattr(module, "note", type(module)))
    assert torch.equal(layer.scaled(), 3 * layer.weight) and (layer.note, layer.layer.note) == (nn.Activated, Scaled)


def test_a_plain_layer_or_a_subclass_cannot_take_an_activation():
    class Square(nn.Linear):
        def __init__(self, width, activation=None):
            super().__init__(width, width, activation=activation)

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for attempt in (
        lambda: Square(2, activation="relu"),
        lambda: Doubled(2, 2, activation="relu"),
        lambda: setattr(Square(2), "activation", "relu"),
        lambda: setattr(nn.GLU(), "activation", "relu"),
    ):
        with pytest.raises(TypeError, match=r"nn\.Activated\(layer, activation\)"):
            attempt()


def test_copies_and_checkpoints_are_whole():
    layer, x = linear(), randn(3, 4)
    assert list(layer.state_dict()) == list(dict(layer.named_parameters())) == ["layer.weight", "layer.bias"]
    loaded = linear()
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
    with pytest.raises(RuntimeError, match="Unexpected key"):
        loaded.load_state_dict({**layer.state_dict(), "weight": layer.weight})
