"""Asks whether a sentiment model is uncertain where it is wrong, on single words that people have rated.

The ratings are the VADER lexicon's (Hutto and Gilbert, 2014), each the mean of ten raters.
"""

import argparse
import random
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

import maskless.torch as ml

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS, DRAWS = 400, 30
CLEAR = 1.0  # Ratings go from -4 to 4, and those nearer to 0 than this are left out.


def area_under_curve(scores: Tensor, is_wrong: Tensor) -> float:
    """Returns the chance that a wrong prediction scores higher than a right one."""
    return float((scores[is_wrong, None] - scores[~is_wrong]).sign().mean() + 1) / 2


def plot(scores: dict[str, Tensor], is_wrong: dict[str, Tensor]) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes, counts = figure.subplots(), torch.arange(1, WORDS + 1)
    for name, score in scores.items():
        axes.plot(100 * counts / WORDS, 100 * is_wrong[name][score.argsort()].cumsum(0) / counts, label=name)
    axes.set(xlabel="% of the words that are answered, from the most certain", ylabel="% of those that are wrong")
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("uncertainty.png"), help="where to write the plot")
    path, ratings = parser.parse_args().plot, SentimentIntensityAnalyzer().lexicon
    words = random.Random(0).sample([w for w in ratings if w.isalpha() and abs(ratings[w]) >= CLEAR], WORDS)
    labels = torch.tensor([ratings[word] > 0 for word in words])
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSequenceClassification.from_pretrained(MODEL)
    batch = tokenizer(words, padding=True, return_tensors="pt")

    draws = ml.sample_outputs(model, kwargs=batch, draws=DRAWS, rng=0)

    alone = ml.sample_outputs(model, kwargs=tokenizer(words[7], return_tensors="pt"), draws=5, rng=0, samples=[7])
    print(f"Alone and unpadded, a word's draws differ by at most {(alone[:, 0] - draws[:5, 7]).abs().max():.0e}.")
    with torch.no_grad():
        single = model(**batch).logits[None]
    measures = {
        "predictive entropy": (ml.predictive_entropy, draws),
        "mutual information": (ml.mutual_information, draws),
        "entropy of one pass without dropout": (ml.predictive_entropy, single),
    }
    scores, is_wrong = {}, {}
    for name, (measure, logits) in measures.items():
        score = scores[name] = measure(logits, logits=True)
        wrong = is_wrong[name] = ml.predictive_mean(logits, logits=True).argmax(-1) != labels
        sure, unsure = (half.float().mean() for half in wrong[score.argsort()].chunk(2))
        print(
            f"{name}: {sure:.1%} of the more certain half is wrong, and {unsure:.1%} of the other. "
            f"AUROC {area_under_curve(score, wrong):.2f}."
        )
    plot(scores, is_wrong).savefig(path, dpi=100)


if __name__ == "__main__":
    main()
