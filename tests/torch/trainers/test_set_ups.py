"""No ordinary job is silently unequal in two layouts, and none that is equal gets a warning."""

import pytest

from set_ups import FOR_RANKS, SET_UPS, outcome, verdict, verdicts_on_ranks

# These also run on the oldest trainers. `make soak` runs all.
QUICK = [
    "BERT classifier, 21 samples",
    "BERT classifier in bfloat16",
    "BERT classifier on a stream",
    "BERT classifier with class weights, in bfloat16",
    "BERT classifier that drops the last batch",
    "BERT tagger",
    "BERT with masked words",
    "GPT-2 with samples that have no labels",
    "GPT-2 padded on the left, in bfloat16",
    "Wav2Vec2",
    "Wav2Vec2 with an adapter's layer drop",
    *(name for name in SET_UPS if name.startswith("Lightning") and "LoRA" not in name),
]
WITH_NEW_LIBRARIES = [
    "RoBERTa packed from position 2",
    "prompt tuning on the left",
    "prompt tuning on the left, with attention dropout",
    "LLaVA with LoRA and 0 to 3 images",
    "cross-encoder on lists",
    "cross-encoder without labels",
    "Lightning with a new LoRA",
]
ON_RANKS = [
    "BERT classifier, 21 samples",
    "BERT classifier on a stream",
    "Llama with FSDP2",
    "BERT tagger",
    "ViT with augmentation",
    "a loop with accelerate",
    "a loop with DDP",
    "Lightning with FSDP2",
    "Lightning with a summed loss",
    "Lightning with two views from the collator",
    "Lightning that shuffles",
    "Lightning with packed rows",
    "Lightning packed by the collator",
    "Lightning with tensor parallelism",
]


def assert_as_promised(name):
    whole = None if SET_UPS[name].says else outcome(name, 1)
    assert verdict(name, whole, outcome(name, 4)) is None


@pytest.mark.parametrize("name", QUICK)
def test_with_the_trainer_alone(name):
    assert_as_promised(name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.heavy if name in WITH_NEW_LIBRARIES else pytest.mark.slow)
        for name in SET_UPS
        if name not in QUICK
    ],
)
def test_the_others(name):
    assert_as_promised(name)


@pytest.mark.heavy
@pytest.mark.parametrize("names", [ON_RANKS, pytest.param(FOR_RANKS, marks=pytest.mark.slow)], ids=["some", "all"])
def test_two_ranks(names):
    assert verdicts_on_ranks(names) == dict.fromkeys(names)
