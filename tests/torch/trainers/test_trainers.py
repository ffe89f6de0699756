"""One call gives the same weights for every layout of a run, in the real trainers."""

import lightning
import pytest
import pytorch_lightning
import torch
import transformers
from torch import nn

import families
import maskless.torch as ours
import trainers
from maskless.lightning import Reproducible
from maskless.transformers import reproducible
from set_ups import on_two_ranks
from support import assert_equal, run_python
from trainers import hugging_face, train

# Losses with negatives from the batch get this warning, which test_set_ups.py asks for.
pytestmark = pytest.mark.filterwarnings("ignore:.*no sum or mean over samples")
CASES = [*(each for each in trainers.HUGGING_FACE if "across" not in each), "Lightning"]
IN_BATCH_NEGATIVES = ("SimCSE", "cached")
# Their trainers are tested with other cases too.
FURTHER_CASES = ["DeBERTa", "Swin", "Seq2Seq", "SFT", "SFT packed", "pairs", "SimCSE"]
MAIN_CASES = [each for each in CASES if each not in FURTHER_CASES]


def gap(first, second):
    return float((first - second).abs().max())


def assert_same(first, second):
    assert gap(first, second) < 2e-5


@pytest.mark.heavy
@pytest.mark.parametrize("case", [*MAIN_CASES, *(pytest.param(each, marks=pytest.mark.slow) for each in FURTHER_CASES)])
def test_accumulation_and_a_resume(case, tmp_path):
    whole = train(case, tmp_path)
    if case in IN_BATCH_NEGATIVES:
        assert_equal(train(case, tmp_path, resumes=True), whole)
    else:
        # Transformers 5.27 saves Swin's weights under names that its `Trainer` does not load.
        assert_same(train(case, tmp_path, micro_batches=4, resumes=case != "Swin"), whole)
        assert gap(*(train(case, tmp_path, each, is_keyed=False) for each in (1, 4))) > 1e-3


@pytest.mark.heavy
@pytest.mark.parametrize("chosen", [["DPO", "SFT packed", "cached"], pytest.param(CASES, marks=pytest.mark.slow)])
def test_two_ranks(chosen, tmp_path):
    cases = {f"{each} across ranks" if each in IN_BATCH_NEGATIVES else each: each for each in chosen}
    on_two_ranks(trainers.__file__, tmp_path, *cases)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    gaps = {case: gap(first[case], train(alone, tmp_path / "alone")) for case, alone in cases.items()}
    assert max(gaps.values()) < 2e-5, gaps
    assert all(first[case].equal(second[case]) for case in cases)


def test_a_cached_loss_gives_the_weights_of_the_plain_one(tmp_path):
    assert gap(train("cached", tmp_path), train("SimCSE", tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("case", "other", "settings"),
    [
        ("SFT without padding", "SFT", {}),
        ("OPT on the left, with layer drop",) * 2 + ({"gradient_checkpointing": True},),
        ("SFT", "SFT", {"gradient_checkpointing": False}),
        pytest.param(
            "BERT", "BERT", {"torch_compile": True, "torch_compile_backend": "aot_eager"}, marks=pytest.mark.heavy
        ),
    ],
)
def test_what_else_changes_nothing(case, other, settings, tmp_path):
    assert_same(train(case, tmp_path, **settings), train(other, tmp_path))


def masks_of(module):
    """Collects the first tokens' decisions in each row that the module drops."""
    rows = []
    record = lambda out: rows.extend(map(tuple, (out[:, :3] != 0).flatten(1).tolist()))  # noqa: E731
    module.register_forward_hook(lambda _, args, out: record(out) if out.requires_grad else None)
    return rows


def test_no_two_views_samples_or_steps_share_a_mask(tmp_path):
    trainer = reproducible(hugging_face("SimCSE", tmp_path, micro_batches=2), folded=False)
    rows = masks_of(trainer.model[0].auto_model.embeddings.dropout)
    trainer.train()
    assert len(set(rows)) == len(rows) == 2 * trainers.BATCH * trainers.STEPS


def test_layer_drop_changes_with_the_step_and_not_with_the_micro_batch(tmp_path):
    trainer = reproducible(hugging_face(CASES[2], tmp_path, micro_batches=2, max_steps=8), folded=True)
    decoder, runs = trainer.model.model.decoder, []
    decoder.register_forward_pre_hook(lambda *_: runs.append([]))
    for number, layer in enumerate(decoder.layers):
        layer.register_forward_pre_hook(lambda *_, number=number: runs[-1].append(number))
    trainer.train()
    del runs[:-16]  # These are the check's.
    assert runs[::2] == runs[1::2]
    assert len(set(map(tuple, runs))) > 2


def test_evaluation_and_the_process_are_untouched(tmp_path):
    stock, trainer = (hugging_face("BERT", tmp_path) for _ in range(2))
    assert reproducible(reproducible(trainer)) is trainer
    trainer.train()
    assert torch.initial_seed() == trainer.args.seed
    stock.model.load_state_dict(trainer.model.state_dict())
    assert_equal(*(each.predict(each.train_dataset).predictions for each in (trainer, stock)))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in trainer.model.modules())
    assert_equal(trainers.weights(trainer.model), train("BERT", tmp_path))


def test_a_model_that_is_made_by_train_and_an_earlier_patch(tmp_path):
    stock = hugging_face("BERT", tmp_path)
    make = lambda: transformers.BertForSequenceClassification(stock.model.config)  # noqa: E731
    trainer = reproducible(
        transformers.Trainer(None, stock.args, stock.data_collator, stock.train_dataset, model_init=make)
    )
    first = (trainer.train(), trainers.weights(trainer.model))[1]
    assert_equal((trainer.train(), trainers.weights(trainer.model))[1], first)
    assert families.who_draws(trainer.model.train(), families.TOKENS)[1] == 0

    trainer = hugging_face("Swin", tmp_path)
    ours.patch(trainer.model, skip=True)
    classes = list(map(type, trainer.model.modules()))
    assert list(map(type, reproducible(trainer).model.modules())) == classes


class Masks(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.3)


def test_set_ups_that_cannot_be_made_reproducible(tmp_path):
    with pytest.raises(TypeError, match="trainer must be"):
        reproducible(nn.Dropout())
    with pytest.raises(ValueError, match="neftune_noise_alpha=5"):
        reproducible(hugging_face("BERT", tmp_path, neftune_noise_alpha=5))
    with pytest.raises(ValueError, match="unbatched must name a module"):
        reproducible(hugging_face("BERT", tmp_path), unbatched=["nothing"])
    by_hand, left, misfit = (hugging_face(each, tmp_path) for each in ("BERT", "Seq2Seq", "DeBERTa"))
    by_hand.model.dropout, left.data_collator.tokenizer.padding_side = Masks(), "left"
    for trainer, options, text in (
        (by_hand, {}, "left to torch"),
        (left, {}, "on the right"),
        (misfit, {"folded": False}, "leave out folded"),
    ):
        before = trainers.weights(trainer.model)
        with pytest.raises((RuntimeError, ValueError), match=text):
            reproducible(trainer, **options).train()
        assert_equal(trainers.weights(trainer.model), before)
        assert torch.initial_seed() == trainer.args.seed


@pytest.mark.filterwarnings("ignore:this run is unchecked")
@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_lightning_with_tokens_first_and_after_an_error(package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.drop, self.scale, self.rows = nn.Dropout(0.5), nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.rows += self.drop(batch).transpose(0, 1).flatten(1).tolist()
            return self.scale * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def rows(size, **options):
        module, loader = Module(), torch.utils.data.DataLoader([torch.ones(5, size, 9)] * (8 // size), None)
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
        package.Trainer(
            accelerator="cpu", callbacks=Reproducible(3, **options), accumulate_grad_batches=4 // size, **settings
        ).fit(module, loader)
        return module.rows

    with pytest.raises(ValueError, match="does not fit the ids"):
        rows(4, batch_axis=1)
    assert torch.initial_seed() == 0
    options = {"batch_axis": 1, "batch_size": lambda batch: batch.shape[1]}
    assert rows(4, **options) == rows(1, **options)
    assert len(set(map(tuple, rows(2, **options)))) == 8


def test_importing_maskless_loads_no_trainer():
    code = "import sys, maskless.torch; print(*{'transformers', 'lightning', 'trl'} & sys.modules.keys())"
    assert run_python(code) == ""
