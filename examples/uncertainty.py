"""Monte Carlo dropout for a sentiment model: each sentence gets the same draws alone and in any batch."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import maskless.torch as ml
from maskless import Key

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, clever film that I would gladly see again.",
    "It is not bad.",
    "The plot is a mess, though the music almost saves it.",
    "I expected less.",
    "It runs for two hours.",
    "Dull from the first scene to the last.",
]
DRAWS, SIGMAS = 200, 4


def log_odds(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).logits.diff()[:, 0]


def keyed_draws(model: nn.Module, batch: dict[str, Tensor], ids: list[int], count: int) -> Tensor:
    draws = []
    with ml.monte_carlo(model):
        for draw in trange(count, leave=False):
            with ml.keyed(model, Key(0, draw), samples=ids):
                draws.append(log_odds(model, batch))
    return torch.stack(draws)


def plot(draws: dict[str, Tensor]) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    axes = figure.subplots()
    for shift, (name, values) in zip((-0.2, 0.2), draws.items(), strict=True):
        places = torch.arange(len(SENTENCES)) + shift + torch.linspace(-0.1, 0.1, len(values))[:, None]
        axes.scatter(values, places, s=4, alpha=0.5, linewidths=0, label=name)
    axes.axvline(0, color="black", linestyle="dashed", linewidth=0.8)
    axes.set_yticks(range(len(SENTENCES)), SENTENCES)
    axes.invert_yaxis()
    axes.set(xlabel="log-odds of a positive review", title=f"{DRAWS} dropout draws for each sentence")
    axes.legend(markerscale=3, frameon=False)
    return figure


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("uncertainty.png"), help="where to write the plot")
    path = parser.parse_args().plot
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSequenceClassification.from_pretrained(MODEL)

    def encoded(ids: list[int]) -> dict[str, Tensor]:
        return tokenizer([SENTENCES[each] for each in ids], padding=True, return_tensors="pt")

    everything = list(range(len(SENTENCES)))
    ours = keyed_draws(model, encoded(everything), everything, DRAWS)
    for ids in ([3], [5, 3, 1]):
        gap = (keyed_draws(model, encoded(ids), ids, 20) - ours[:20, ids]).abs().max()
        print(f"As the batch {ids}, the draws differ by at most {gap:.0e}.")
        assert gap < 1e-3

    torch.manual_seed(0)
    model.train()  # in this model, training turns on nothing but dropout
    stock = torch.stack([log_odds(model, encoded(everything)) for _ in trange(DRAWS, leave=False)])
    print(f"\n{'maskless':>14}{'PyTorch':>16}")
    for sentence, *columns in zip(SENTENCES, ours.T, stock.T, strict=True):
        print(*(f"{each.mean():+7.2f} ± {each.std():.2f} " for each in columns), sentence)
    for name, moment in (("means", lambda draws: draws), ("variances", lambda draws: (draws - draws.mean(0)) ** 2)):
        first, second = moment(ours), moment(stock)
        score = ((first - second).mean(0) / ((first.var(0) + second.var(0)) / DRAWS).sqrt()).abs().max()
        print(f"The {name} differ by at most {score:.1f} standard errors.")
        assert score < SIGMAS
    plot({"maskless": ours, "PyTorch": stock}).savefig(path, dpi=100)


if __name__ == "__main__":
    main()
