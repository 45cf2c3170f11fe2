"""Fine-tune a converted text classifier on padded batches, beside the original.

    python examples/finetune_text.py [--model google-bert/bert-base-uncased] [--steps 20]

`--model` is any encoder that transformers can load; without it, a tiny BERT starts from random weights. The task
is to tell warm reviews from cold ones, in sentences made from templates. Padding has no gradient, so large
linear layers skip those rows. Without a GPU the kernels run in Triton's interpreter.
"""

import argparse
import copy
import os
import random
from collections.abc import Iterator
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

import transformers

import tilewise

VERDICTS = (["dull", "awful", "clumsy"], ["fine", "superb", "moving"])
SUBJECTS = ["the film", "this book", "her new play"]
ASIDES = ["i must say", "from start to end", "as my friends told me", "in every way"]


def review(rng: random.Random) -> tuple[str, int]:
    label = rng.randrange(2)
    asides = rng.sample(ASIDES, rng.choice([0, 0, 0, 1, 3]))
    return " ".join([rng.choice(SUBJECTS), "was", rng.choice(VERDICTS[label]), *asides]), label


def load(name: str | None) -> tuple[Any, torch.nn.Module]:
    """A tokenizer and a model."""
    if name is not None:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
        return transformers.AutoTokenizer.from_pretrained(name), model
    words = " ".join(["[PAD] [UNK] [CLS] [SEP] [MASK] was", *VERDICTS[0], *VERDICTS[1], *SUBJECTS, *ASIDES]).split()
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, **sizes)
    return transformers.BertTokenizer(vocab=vocabulary), transformers.BertForSequenceClassification(config)


def batches(tokenizer: Any, steps: int, size: int) -> Iterator[dict[str, torch.Tensor]]:
    rng = random.Random(0)
    for _ in range(steps):
        texts, labels = zip(*(review(rng) for _ in range(size)), strict=True)
        encoded = tokenizer(list(texts), padding=True, return_tensors="pt")
        yield {name: value.to(DEVICE) for name, value in {**encoded, "labels": torch.tensor(labels)}.items()}


def train(model: torch.nn.Module, data: list[dict[str, torch.Tensor]], rate: float) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    losses = []
    for batch in data:
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=32 if DEVICE == "cuda" else 8)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer, original = load(options.model)
    # Dropout is off, so that the two runs can be compared: ours draws other masks than PyTorch's.
    original = original.to(DEVICE).eval()
    converted = tilewise.convert(copy.deepcopy(original))  # the only change
    data = list(batches(tokenizer, options.steps, options.batch))
    masks = torch.cat([batch["attention_mask"].flatten() for batch in data])
    print(f"{1 - masks.float().mean():.0%} of the tokens are padding")

    ours, theirs = (train(model, data, 5e-5 if options.model else 5e-3) for model in (converted, original))
    print("step  converted  original")
    for step, (loss, original_loss) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {loss:9.5f}  {original_loss:8.5f}")


if __name__ == "__main__":
    main()
