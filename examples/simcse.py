"""Fine-tune all-MiniLM-L6-v2 in the SimCSE way, once with PyTorch's dropout and once after `patch(model)`.

Two dropout views of each passage are the positive pair, and the rest of the batch are the negatives.
"""

import argparse
import copy
import random
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import maskless.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES, WORDS, TOKENS = 8, 100, 128


class Run:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.optimiser = model.train(), torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        twice = {name: values.repeat(2, 1) for name, values in batch.items()}
        pooled = (self.model(**twice).last_hidden_state * twice["attention_mask"][..., None]).sum(1)
        first, second = F.normalize(pooled).chunk(2)
        # At SimCSE's temperature of 0.05 this model already scores almost 0 on a small batch.
        return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(first)))

    def step(self, batch: dict[str, torch.Tensor]) -> None:
        start = time.perf_counter()
        loss = self.loss(batch)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    def saved_megabytes(self, batch: dict[str, torch.Tensor]) -> float:
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.setdefault(t.untyped_storage().data_ptr(), t), id
        ):
            self.loss(batch)
        weights = {parameter.data_ptr() for parameter in self.model.parameters()}
        return sum(t.untyped_storage().nbytes() for address, t in saved.items() if address not in weights) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's own documentation)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--unfused", action="store_true", help="compare with patch(model, fuse=False), not PyTorch")
    options = parser.parse_args()
    try:
        words = (options.text.read_text("utf-8-sig") if options.text else " ".join(topics.values())).split()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    passages = sorted({" ".join(words[start : start + WORDS]) for start in range(0, len(words), WORDS)})
    if len(passages) < PASSAGES or options.steps < 4:
        parser.error(f"needs {PASSAGES * WORDS} words and 4 steps, got {len(words)} and {options.steps}")

    torch.manual_seed(0)
    tokenizer, model, sampler = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL), random.Random(0)
    runs = {"unfused" if options.unfused else "PyTorch": Run(copy.deepcopy(model)), "maskless": Run(model)}
    if options.unfused:
        maskless.torch.patch(runs["unfused"].model, fuse=False)
    print(maskless.torch.patch(model))
    progress = tqdm(range(options.steps), "training both")
    for step in progress:
        chosen = sampler.sample(passages, PASSAGES)
        batch = dict(tokenizer(chosen, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"))
        for run in runs.values():
            torch.manual_seed(step)
            run.step(batch)
        progress.set_postfix({name: f"{run.losses[-1]:.3f}" for name, run in runs.items()})

    print(f"\n{'':10}{'step':>9}{'saved activations':>20}   loss in each quarter of the run")
    for name, run in runs.items():
        quarters = " ".join(f"{part.mean():.3f}" for part in torch.tensor(run.losses).tensor_split(4))
        print(f"{name:10}{statistics.median(run.seconds):7.2f} s{run.saved_megabytes(batch):17.0f} MB   {quarters}")
    if options.unfused:
        gaps = torch.tensor(runs["unfused"].losses) - torch.tensor(runs["maskless"].losses)
        print(f"The two losses of a step differ by at most {gaps.abs().max():.1e}.")


if __name__ == "__main__":
    main()
