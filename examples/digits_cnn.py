"""Train a small CNN of Tilewise layers on scikit-learn's handwritten digits, beside its torch.nn twin.

    python examples/digits_cnn.py [--epochs 4]

Without a GPU the kernels run in Triton's interpreter. Convolutions use TF32, as PyTorch's do on a GPU, so
the two losses agree to about three digits.
"""

import argparse
import os
from types import ModuleType

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

from sklearn.datasets import load_digits

import tilewise
from tilewise.kernels.runtime import recording


def build(nn: ModuleType) -> torch.nn.Module:
    """The same lines make both models. Tilewise's Sequential hands each activation to the layer before it."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),  # 8 x 8 to 4 x 4
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),  # to 2 x 2
        nn.ReLU(),
        nn.Conv2d(32, 10, 2, stride=2),  # to one pixel of ten scores
        nn.Flatten(),
    ).to(DEVICE, memory_format=torch.channels_last)


def train(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> list[float]:
    """The mean loss of each epoch."""
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    losses = []
    for _ in range(epochs):
        total = 0.0
        for batch, targets in zip(images.split(96), labels.split(96), strict=True):
            loss = torch.nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        losses.append(total / len(images))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    pixels, digits = (torch.from_numpy(part).to(DEVICE) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(digits))
    held_out, images = (pixels[order].float() / 8 - 1).view(-1, 1, 8, 8).tensor_split([360])
    held_out_labels, labels = digits[order].tensor_split([360])
    model, twin = build(tilewise.nn), build(torch.nn)
    twin.load_state_dict(model.state_dict())

    ours, theirs = (train(each, images, labels, options.epochs) for each in (model, twin))
    print("epoch  tilewise.nn  torch.nn")
    for epoch, (loss, twin_loss) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{epoch:5}  {loss:11.5f}  {twin_loss:8.5f}")
    with torch.no_grad(), recording() as launches:
        accuracy = (model(held_out).argmax(1) == held_out_labels).float().mean()
    print(f"held-out accuracy: {accuracy:.1%}, from {len(launches)} Triton launches")


if __name__ == "__main__":
    main()
