"""Fine-tunes a pretrained ViT on scikit-learn's digits twice: as it is, and with its dropped branches skipped."""

import argparse
import copy
import time

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm

import maskless.torch as ml

MODEL, BATCH, PIXELS = "vit_small_patch16_224.augreg_in21k_ft_in1k", 32, 96
RATE = 0.4  # The rate rises from 0 in the first block to this in the last.


def images_of(digits: Tensor) -> Tensor:
    """Turns rows of 8 x 8 values from 0 to 16 into normalised colour images."""
    return F.interpolate(digits.view(-1, 1, 8, 8).float() / 8 - 1, PIXELS, mode="bilinear").expand(-1, 3, -1, -1)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> float:
    """Returns the seconds that it took. Both models get the same batches."""
    order = torch.Generator().manual_seed(0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images), generator=order).split(BATCH)]
    body = [each for name, each in model.named_parameters() if not name.startswith("head.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": model.head.parameters()}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [5e-5, 1e-3], len(batches), pct_start=0.15)
    model.train()
    start = time.perf_counter()
    for rows in tqdm(batches, leave=False):
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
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
    stock = timm.create_model(MODEL, pretrained=True, num_classes=10, img_size=PIXELS, drop_path_rate=RATE)
    nn.init.zeros_(stock.head.weight)  # A random head's first gradients can wipe out the pretrained features.
    print(ml.patch(skipping := copy.deepcopy(stock), skip=True), end="\n\n")
    for name, model in (("stock", stock), ("skip=True", skipping)):
        seconds = train(model, images_of(digits), labels, epochs)
        with torch.no_grad():
            accuracy = model.eval()(images_of(test_digits)).argmax(1).eq(test_labels).float().mean()
        print(f"{name:>9}: {seconds:5.1f} s of training, and {accuracy:.1%} of {len(test_labels)} other digits right")


if __name__ == "__main__":
    main()
