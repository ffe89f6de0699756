"""Fine-tunes a pretrained ViT on scikit-learn's digits twice: as it is, and with its dropped branches skipped."""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForImageClassification

import maskless.torch as ml

MODEL, RATE, BATCH, PIXELS = "facebook/dinov2-small", 0.3, 32, 70


def images_of(digits: Tensor) -> Tensor:
    """Turns rows of 8 x 8 values from 0 to 16 into normalised colour images."""
    return F.interpolate(digits.view(-1, 1, 8, 8).float() / 4 - 2, PIXELS, mode="bilinear").expand(-1, 3, -1, -1)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> float:
    """Returns the seconds that it took. Both models get the same batches."""
    order = torch.Generator().manual_seed(0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images), generator=order).split(BATCH)]
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters()}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-5, 2e-3], len(batches), pct_start=0.15)
    model.train()
    start = time.perf_counter()
    for rows in tqdm(batches, leave=False):
        model(images[rows], labels=labels[rows]).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    parts = train_test_split(*load_digits(return_X_y=True), test_size=0.25, random_state=0)
    digits, test_digits, labels, test_labels = map(torch.from_numpy, parts)

    torch.manual_seed(0)
    stock = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10, drop_path_rate=RATE)
    print(ml.patch(skipping := copy.deepcopy(stock), skip=True), end="\n\n")
    for name, model in (("stock", stock), ("skip=True", skipping)):
        seconds = train(model, images_of(digits), labels, epochs)
        with torch.no_grad():
            accuracy = model.eval()(images_of(test_digits)).logits.argmax(1).eq(test_labels).float().mean()
        print(f"{name:>9}: {seconds:5.1f} s of training, and {accuracy:.1%} of {len(test_labels)} other digits right")


if __name__ == "__main__":
    main()
