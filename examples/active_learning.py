"""Asks whether labelling the digits that a network is unsure of teaches it more than labelling at random.

The data are scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import maskless.torch as ml

SEEDS, DRAWS, STEPS, HELD_OUT = 5, 30, 200, 600
LABELS = range(20, 141, 10)


def trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def bald_scores(model: nn.Module, pool: Tensor) -> Tensor:
    found = ml.sample_batches(model, pool.split(512), draws=DRAWS)
    return torch.cat([ml.mutual_information(draws, logits=True) for _, draws in found])


def accuracies(x: Tensor, y: Tensor, seed: int, way: str) -> list[float]:
    """With one seed, both ways start from the same labels and are tested on the same digits."""
    torch.manual_seed(seed)
    test, labelled, pool = torch.randperm(len(x)).tensor_split([HELD_OUT, HELD_OUT + LABELS.start])
    found = []
    for _ in LABELS:
        model = trained(x[labelled], y[labelled])
        found.append(100 * model(x[test]).argmax(1).eq(y[test]).float().mean().item())
        scores = bald_scores(model, x[pool]) if way == "BALD" else torch.rand(len(pool))
        chosen, pool = pool[scores.argsort(descending=True)].tensor_split([LABELS.step])
        labelled = torch.cat([labelled, chosen])
    return found


def plot(curves: dict[str, Tensor]) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for way, runs in curves.items():
        axes.plot(LABELS, runs.mean(0), label=way)
        axes.fill_between(LABELS, runs.amin(0), runs.amax(0), alpha=0.2)
    axes.set(xlabel="labels", ylabel=f"% right (mean and range of {SEEDS} seeds)")
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("active_learning.png"), help="where to write it")
    path, digits = parser.parse_args().plot, load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    curves = {way: torch.tensor([accuracies(x, y, seed, way) for seed in range(SEEDS)]) for way in ("BALD", "random")}
    for column in range(3, len(LABELS), 3):
        bald, random = (runs[:, column] for runs in curves.values())
        print(
            f"{LABELS[column]} labels: BALD {bald.mean():.1f}%, random {random.mean():.1f}%. "
            f"BALD is ahead for {(bald > random).sum()} of {SEEDS} seeds."
        )
    plot(curves).savefig(path, dpi=100)


if __name__ == "__main__":
    main()
