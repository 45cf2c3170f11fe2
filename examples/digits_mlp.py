"""Train an MLP of Tilewise layers on scikit-learn's handwritten digits, beside its torch.nn twin.

    python examples/digits_mlp.py [--epochs 12] [--plot losses.png]

Without a GPU the kernels run in Triton's interpreter.
"""

import argparse
import os
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tilewise import nn
from tilewise.kernels.runtime import recording


def load() -> list[torch.Tensor]:
    """Training images, held-out images, and their labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 8 - 1).astype("float32"), labels, test_size=0.2, random_state=0, stratify=labels)
    return [torch.from_numpy(part).to(DEVICE) for part in parts]


def train(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> list[float]:
    """The mean loss of each epoch."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    order = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(images), generator=order).split(128):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        losses.append(total / len(images))
    return losses


def plot(ours: list[float], theirs: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    epochs = range(1, len(ours) + 1)
    axes.plot(epochs, theirs, color="0.7", linewidth=5, label="torch.nn")
    axes.plot(epochs, ours, "o-", label="tilewise.nn")
    axes.set(xlabel="epoch", ylabel="training loss", yscale="log", title="An MLP on the digits")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--plot", type=Path, help="write the loss curves to this image")
    options = parser.parse_args()

    torch.manual_seed(0)
    images, held_out, labels, held_out_labels = load()
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10)).to(DEVICE)
    twin = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 10)).to(DEVICE)
    twin.load_state_dict(model.state_dict())

    ours, theirs = (train(each, images, labels, options.epochs) for each in (model, twin))
    print("epoch  tilewise.nn  torch.nn")
    for epoch, (loss, twin_loss) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{epoch:5}  {loss:11.5f}  {twin_loss:8.5f}")
    with torch.no_grad(), recording() as launches:
        accuracy = (model(held_out).argmax(1) == held_out_labels).float().mean()
    print(f"held-out accuracy: {accuracy:.1%}, from {len(launches)} Triton launches")
    if options.plot:
        plot(ours, theirs, options.plot)


if __name__ == "__main__":
    main()
