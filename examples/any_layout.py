"""Fine-tune all-MiniLM-L6-v2 as one batch, as micro-batches, with DDP and with FSDP2, and compare the losses.

Run it with `python examples/any_layout.py`. The two ranks talk over loopback. The task is to tell whether a passage of
Python's documentation comes from its first half.
"""

import contextlib
import copy
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import maskless.torch as ml
from maskless import Key

MODEL, STEPS, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 20, 8
LAYOUTS = ("one batch", "accumulated", "DDP", "FSDP2")


def train(model: nn.Module, tokens: list, labels: list, steps: int, layout: str, is_keyed: bool) -> list[float]:
    model, is_shared = copy.deepcopy(model).train(), layout in ("DDP", "FSDP2")
    if is_keyed:
        ml.patch(model)
    if layout == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "FSDP2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimiser, order, losses = torch.optim.SGD(model.parameters(), 0.02), torch.Generator().manual_seed(0), []
    torch.manual_seed(0)
    for step in range(steps):
        batch, total = torch.randperm(len(tokens), generator=order)[:BATCH], torch.zeros(())
        if is_shared:
            batch = batch[dist.get_rank() :: dist.get_world_size()]
        for ids in batch.flip(0).chunk(4) if layout == "accumulated" else [batch]:
            padded = nn.utils.rnn.pad_sequence([torch.tensor(tokens[each]) for each in ids], batch_first=True)
            with ml.keyed(model, Key(0, step), samples=ids) if is_keyed else contextlib.nullcontext():
                logits = model(padded, attention_mask=padded != 0).logits
            loss = F.cross_entropy(logits, torch.tensor(labels)[ids], reduction="sum") / len(batch)
            loss.backward()
            total += loss.detach()
        optimiser.step()
        optimiser.zero_grad()
        if is_shared:
            dist.all_reduce(total.div_(dist.get_world_size()))
        losses.append(total.item())
    return losses


def compare(model: nn.Module, tokens: list, labels: list, steps: int) -> None:
    gaps = {}
    for title, is_keyed in (("PyTorch", False), ("maskless", True)):
        losses = torch.tensor([train(model, tokens, labels, steps, layout, is_keyed) for layout in LAYOUTS])
        gaps[title] = (losses - losses[0]).abs().amax(1)[1:]
        if dist.get_rank() == 0:
            print(f"\n{title:8}", *(f"{layout:>12}" for layout in LAYOUTS))
            for step, row in enumerate(losses.T):
                print(f"step {step:<3}", *(f"{loss:12.6f}" for loss in row))
            print(f"{'largest gap':21}", *(f"{gap:12.1e}" for gap in gaps[title]))
    assert gaps["maskless"].max() < 1e-5 < gaps["PyTorch"].min()


def worker(rank: int, meeting_place: str) -> None:
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=2)
    logging.set_verbosity_error()  # it would point out that the classifier is new, which is the intent
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    torch.manual_seed(0)
    words = " ".join(topics.values()).split()
    passages = [" ".join(words[start : start + 8 + start % 17]) for start in range(0, len(words), 100)]
    labels = [int(number < len(passages) / 2) for number in range(len(passages))]
    tokens = AutoTokenizer.from_pretrained(MODEL)(passages, truncation=True, max_length=48).input_ids
    compare(AutoModelForSequenceClassification.from_pretrained(MODEL), tokens, labels, STEPS)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, ((Path(folder) / "ranks").as_uri(),), nprocs=2)
