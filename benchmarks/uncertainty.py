"""Monte Carlo dropout: `sample_outputs`, the usual loop, and the wrappers of baal and torch-uncertainty."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import timm
import torch
import torchvision
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

import maskless.torch as ml
from measuring import OURS, Contenders, Row, in_new_process, peak_bytes, race, races, row


class Picking(nn.Module):
    """The wrappers need a model of one tensor, that returns one."""

    def __init__(self, inner: nn.Module, name: str) -> None:
        super().__init__()
        self.inner, self.name = inner, name

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x)[self.name]


def distilbert() -> tuple[nn.Module, Tensor]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return Picking(model, "logits"), torch.randint(1000, 20000, (1, 16))


def resnet() -> tuple[nn.Module, Tensor]:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    model.fc = nn.Sequential(nn.Dropout(0.5), model.fc)
    return model, torch.randn(8, 3, 224, 224)


def fcn() -> tuple[nn.Module, Tensor]:
    """Its draws are too large for one group, so they share the backbone only if that is kept between groups."""
    return Picking(torchvision.models.segmentation.fcn_resnet50(weights_backbone=None), "out"), torch.randn(
        2, 3, 256, 256
    )


def minilm() -> tuple[nn.Module, Tensor]:
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return Picking(model, "pooler_output"), torch.randint(1000, 20000, (8, 512))


class Case(NamedTuple):
    make: Callable[[], tuple[nn.Module, Tensor]]
    draws: int
    is_small: bool = False  # All draws fit in one batch, which is then the wrappers' faster way.


CASES = {
    "DistilBERT, 32 draws of 16 tokens": Case(distilbert, 32, is_small=True),
    "ResNet-50's head, 100 draws of 8 images": Case(resnet, 100),
    "FCN's head, 30 draws of 2 images": Case(fcn, 30),
    "MiniLM, 30 draws of 8 x 512 tokens": Case(minilm, 30),
}


def contenders(model: nn.Module, x: Tensor, draws: int, is_small: bool) -> Contenders:
    from baal.bayesian import caching_utils, dropout
    from baal.modelwrapper import ModelWrapper, TrainingArgs
    from torch_uncertainty.methods import mc_dropout

    stock, baals = copy.deepcopy(model).train(), dropout.patch_module(model, inplace=False)
    for module in (each for each in stock.modules() if isinstance(each, nn.BatchNorm2d)):
        module.eval()
    if x.is_floating_point():  # Its cache helps only where dropout comes late.
        baals = caching_utils.patch_module(baals)
    wrapper = ModelWrapper(baals.eval(), TrainingArgs(use_cuda=False, replicate_in_memory=is_small))
    # A new input for each call keeps baal's cache from answering out of the call before.
    new = (lambda: x + torch.rand(())) if x.is_floating_point() else x.clone
    uncertain = mc_dropout(copy.deepcopy(model), draws, on_batch=is_small).eval()
    return {
        "stock's loop": lambda: torch.stack([stock(x) for _ in range(draws)]),
        OURS: lambda: ml.sample_outputs(model, x, draws=draws, progress=False),
        "baal": lambda: wrapper.predict_on_batch(new(), draws),
        "torch-uncertainty": partial(uncertain, x),
    } | ({"stock, as one batch": lambda: stock(x.repeat(draws, 1))} if is_small else {})


def peak_of(draws: int) -> int:
    ml.sample_outputs(*minilm(), draws=draws, progress=False)
    return peak_bytes()


@torch.no_grad()
def rows() -> Iterator[Row]:
    for title, case in CASES.items():
        model, x = case.make()
        for warm_up in contenders(model, x, 2, case.is_small).values():
            warm_up()
        racing = contenders(model, x, case.draws, case.is_small)
        runs = races(racing) if case.is_small else [race(racing, 0, 1, is_warm=True)]
        yield row("draws", title, *runs)
    code = "import uncertainty; print(uncertainty.peak_of({}))"
    peaks = {f"{draws} draws": in_new_process(code.format(draws)) for draws in (3, 30)}
    yield row("draws memory", "MiniLM, 8 x 512 tokens", peaks, unit="B")
