"""A convolution and the BatchNorm after it run as one Op, whose epilogue gives the norm its moments."""

import copy

import pytest
import torch

import tilewise
from helpers import DEVICE, assert_accurate, channels_last, names, only_kernels, randn
from tilewise import nn
from tilewise.kernels.norm import launcher
from tilewise.kernels.runtime import pinned, recording


def pair(*arguments, dtype=torch.bfloat16, **options):
    """16-bit filters and a float32 norm, as under autocast."""
    conv = nn.Conv2d(*arguments, **options, device=DEVICE, dtype=dtype).to(memory_format=torch.channels_last)
    norm = nn.BatchNorm2d(conv.out_channels, momentum=1.0, device=DEVICE)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    return conv, norm


def check_moments(conv, norm, x):
    """Against float64, of the very values that the convolution stores."""
    with only_kernels() as launches:
        y = nn.Sequential(conv, norm)(x)
    z = conv(x).detach()
    variance, mean = torch.var_mean(z.double(), (0, 2, 3))
    torch.testing.assert_close(norm.running_var.double(), variance, rtol=2e-6, atol=0)
    assert ((norm.running_mean - mean).abs() <= 3e-7 * (mean.abs() + variance.sqrt())).all()
    theirs, exact = (
        torch.nn.functional.batch_norm(z.to(a), None, None, norm.weight.to(b), norm.bias.to(b), True)
        for a, b in ((z.dtype, torch.float32), (torch.float64, torch.float64))
    )
    assert_accurate(y, theirs, exact)
    assert norm.num_batches_tracked == 1
    return names(launches)


@pytest.mark.core(kind="persistent")
@pytest.mark.parametrize("kind", ["implicit", "groups", "planes", "pointer", "persistent"])
def test_the_epilogue_gives_the_moments_even_about_a_large_mean(kind):
    conv, norm = pair(
        16, 40, 3 if kind in ("implicit", "groups") else 1, groups=1 + (kind == "groups"), dtype=torch.half
    )
    with torch.no_grad():
        conv.bias.copy_(100 * randn(40))
        conv.weight[3] = 0  # its variance is exactly 0
    x = randn(3, 16, 12, 13, dtype=torch.half)
    if kind == "planes":
        conv.weight.data = conv.weight.flatten().view(40, 16, 1, 1)
    with pinned("matmul", algorithm=kind if kind == "persistent" else "pointer"), pinned("rows", block_n=32):
        launched = check_moments(conv, norm, x if kind == "planes" else channels_last(x))
    assert launched == [f"{kind}_matmul" if kind in ("pointer", "persistent") else "implicit_gemm", "normalize_chunks"]


@pytest.mark.core
def test_many_tiles_are_merged_once(monkeypatch):
    monkeypatch.setattr(launcher, "_MOST_PARTS", 8)
    x = channels_last(randn(3, 8, 17, 13, dtype=torch.bfloat16))
    with pinned("implicit", block_m=16), pinned("rows", block_m=128, block_n=16):
        assert check_moments(*pair(8, 8, 3, padding=1), x) == ["implicit_gemm", "merge_parts", "normalize_chunks"]


@pytest.mark.parametrize(("kernel", "family"), [(3, "implicit"), (1, "matmul")])
def test_adding_up_a_split_reduction_gives_the_moments(kernel, family):
    x = channels_last(randn(3, 32, 7, 5, dtype=torch.bfloat16))
    with pinned(family, splits=2, block_k=16), pinned("rows", block_n=32):
        assert check_moments(*pair(32, 40, kernel), x)[1:] == ["reduce_partials", "normalize_chunks"]


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"groups": 8}, {"algorithm": "im2col"}])
def test_the_norm_finds_the_moments_that_a_kernel_cannot_give(options):
    conv, norm = pair(8, 8, 3, **options)
    x = channels_last(randn(3, 8, 9, 11, dtype=conv.weight.dtype))
    with pinned("im2col", bytes=2**14), pinned("rows", block_n=32):
        assert check_moments(conv, norm, x)[-2:] == ["moments", "normalize_chunks"]


class Block(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.BatchNorm2d(4)
        self.activation = activation()

    def forward(self, x):
        return self.activation(self.norm(self.conv(x)) + x)


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.SiLU, torch.nn.Identity, torch.nn.PReLU])
@pytest.mark.parametrize("frozen", ["", "conv", "norm"])
def test_a_block_trains_as_its_original_does(activation, frozen):
    theirs = Block(activation).to(DEVICE, torch.float64)
    if frozen:
        getattr(theirs, frozen).requires_grad_(False)
    ours, x, dy = tilewise.convert(copy.deepcopy(theirs)), *randn(2, 2, 4, 5, 3, dtype=torch.float64)
    results = []
    for model in (ours, theirs):
        leaves = [x.clone().requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
        with recording() as launches:
            y = model(leaves[0])
        first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        (dx,) = torch.autograd.grad(y, leaves[0], dy, create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), leaves, materialize_grads=True)
        results.append((y, first, second, model.state_dict()))
        if model is ours:
            shares = frozen != "conv" and activation is not torch.nn.PReLU
            assert launches and ("ConvBatchNorm" in y.grad_fn.name()) == shares
    torch.testing.assert_close(*results)


def test_an_unbatched_input_keeps_each_layers_idea_of_channels(runs_kernels):
    theirs = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 1), torch.nn.BatchNorm1d(4)).to(DEVICE, torch.float64)
    x = randn(3, 4, dtype=torch.float64)
    torch.testing.assert_close(tilewise.convert(copy.deepcopy(theirs))(x), theirs(x))


def test_a_hook_keeps_the_two_apart_and_so_does_evaluation():
    conv, norm = pair(8, 8, 1)
    model, x, seen = nn.Sequential(conv, norm), randn(2, 8, 3, 3, dtype=torch.bfloat16), []
    assert [entry.kind for entry in tilewise.explain(model).fused] == ["Conv2d + BatchNorm2d"]
    assert not tilewise.explain(model.eval()).fused
    conv.register_forward_hook(lambda layer, inputs, z: seen.append(z))
    model.train()(x)
    assert len(seen) == 1


def test_compiled_and_under_autocast(runs_kernels):
    ours = nn.Sequential(*pair(8, 8, 3, dtype=torch.float32), nn.ReLU())
    compiled, x = torch.compile(copy.deepcopy(ours), fullgraph=True, backend="aot_eager"), randn(2, 8, 5, 5)
    results = []
    for model in (ours, compiled):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x)
        y.square().sum().backward()
        results.append((y, [p.grad for p in model.parameters()], list(model.buffers())))
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(*results, rtol=0, atol=0)
