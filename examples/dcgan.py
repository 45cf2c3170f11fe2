"""Train a DCGAN with a gradient penalty on scikit-learn's 8 x 8 digits.

    python examples/dcgan.py [--steps 2000] [--batch 64] [--width 32] [--plot samples.png]

The penalty differentiates the critic twice. Without a GPU the kernels run in Triton's interpreter, and the
defaults shrink to a few steps.
"""

import argparse
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

from sklearn.datasets import load_digits

from tilewise import nn

NOISE = 16


def make_generator(width: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 2 * width, 2, bias=False),
        nn.BatchNorm2d(2 * width, activation="relu"),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(width, activation="relu"),
        nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1, activation="tanh"),
    )


def make_critic(width: int) -> nn.Module:
    """LayerNorm stands in for BatchNorm here, because the penalty concerns each image on its own."""
    return nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1, activation="leaky_relu"),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.Flatten(),
        nn.LayerNorm(8 * width, activation="leaky_relu"),
        nn.Linear(8 * width, 1),
    )


def gradient_penalty(critic: nn.Module, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    """How far the critic's slope is from 1, between real images and fakes."""
    between = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, device=DEVICE)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def train(generator: nn.Module, critic: nn.Module, steps: int, batch: int) -> Iterator[tuple[float, float]]:
    """For each step, the critic's estimate of the distance from fakes to real images, and the penalty."""
    images = torch.tensor(load_digits().images[:, None] / 8 - 1, dtype=torch.float32).to(DEVICE)
    for_generator, for_critic = (torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.9)) for m in (generator, critic))
    for _ in range(steps):
        real = images[torch.randint(len(images), (batch,))]
        fake = generator(torch.randn(batch, NOISE, 1, 1, device=DEVICE))

        real_scores, fake_scores = critic(torch.cat([real, fake.detach()])).chunk(2)
        distance, penalty = real_scores.mean() - fake_scores.mean(), gradient_penalty(critic, real, fake.detach())
        for_critic.zero_grad()
        (10 * penalty - distance).backward()
        for_critic.step()

        critic.requires_grad_(False)  # so its weight gradients are not computed
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
        critic.requires_grad_(True)
        yield distance.item(), penalty.item()


def peak_megabytes() -> float:
    """Of the GPU's tensors, or else of the whole process."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def plot(generator: nn.Module, path: Path) -> None:
    from matplotlib.image import imsave

    with torch.no_grad():
        samples = generator.eval()(torch.randn(32, NOISE, 1, 1, device=DEVICE))
    framed = torch.nn.functional.pad(samples, (1, 1, 1, 1), value=-1)
    sheet = framed.reshape(4, 8, 10, 10).transpose(1, 2).reshape(40, 80).cpu()
    imsave(path, torch.kron(sheet, torch.ones(8, 8)), cmap="gray_r", vmin=-1, vmax=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000 if DEVICE == "cuda" else 20)
    parser.add_argument("--batch", type=int, default=64 if DEVICE == "cuda" else 8)
    parser.add_argument("--width", type=int, default=32 if DEVICE == "cuda" else 8, help="channels of the outer layers")
    parser.add_argument("--plot", type=Path, help="write generated digits to this image")
    options = parser.parse_args()

    torch.manual_seed(0)
    generator, critic = make_generator(options.width).to(DEVICE), make_critic(options.width).to(DEVICE)
    print(" step  distance  penalty  peak MB")
    for step, (distance, penalty) in enumerate(train(generator, critic, options.steps, options.batch), 1):
        if step % max(options.steps // 10, 1) == 0:
            print(f"{step:5}  {distance:8.4f}  {penalty:7.4f}  {peak_megabytes():7.1f}")
    if options.plot:
        plot(generator, options.plot)


if __name__ == "__main__":
    main()
