"""A tiny training run in each trainer. As a script, this is one of two ranks that run all the cases given to it."""

import contextlib
import os
import sys
from pathlib import Path

import datasets
import lightning
import peft
import sentence_transformers as st
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer import losses, modules
from torch import nn

import families
from maskless.lightning import Reproducible
from maskless.transformers import reproducible
from texts import TEXTS, saved_encoder, tokenizer

BATCH, STEPS = 8, 4
datasets.disable_progress_bars()


def tokenised(label):
    rows = [{**tokenizer()(text), "labels": label(number, text)} for number, text in enumerate(TEXTS)]
    return datasets.Dataset.from_list(rows)


def classifier(config, side="right"):
    def make(settings):
        model = transformers.AutoModelForSequenceClassification.from_config(config())
        data, arguments = tokenised(lambda number, _: number % 2), transformers.TrainingArguments(**settings)
        return transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer(side)), data)

    return make


def opt_config():
    config = families.opt().config
    config.update({"num_hidden_layers": 3, "layerdrop": 0.4, "pad_token_id": 0})
    return config


def swin(settings):
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": number % 2} for number in range(len(TEXTS))]
    return transformers.Trainer(families.swin(), transformers.TrainingArguments(**settings), train_dataset=data)


def seq2seq(settings):
    model, data = families.t5(), tokenised(lambda number, _: [4 + (number + at) % 40 for at in range(4)])
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    return transformers.Seq2SeqTrainer(model, transformers.Seq2SeqTrainingArguments(**settings), collator, data)


def lora():
    return peft.LoraConfig(
        lora_dropout=0.3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )


def sft(**options):
    def make(settings):
        arguments, data = (
            trl.SFTConfig(**settings, **options),
            datasets.Dataset.from_dict({"text": [each + " " for each in TEXTS * 3]}),
        )
        return trl.SFTTrainer(
            families.llama(), arguments, train_dataset=data, processing_class=tokenizer(), peft_config=lora()
        )

    return make


def dpo(settings):
    data = datasets.Dataset.from_dict(
        {"prompt": TEXTS, "chosen": [f" {each} " for each in TEXTS[::-1]], "rejected": [" w1 w2 "] * len(TEXTS)}
    )
    arguments = trl.DPOConfig(**settings, disable_dropout=False)
    return trl.DPOTrainer(
        families.llama(), args=arguments, train_dataset=data, processing_class=tokenizer(), peft_config=lora()
    )


def sentences(make_loss, **columns):
    def make(settings):
        with saved_encoder(families.bert().config) as folder:
            model = st.SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(16)], device="cpu")
        data = datasets.Dataset.from_dict({"first": TEXTS, "second": TEXTS} | columns)
        return st.SentenceTransformerTrainer(
            model, st.SentenceTransformerTrainingArguments(**settings), data, loss=make_loss(model)
        )

    return make


HUGGING_FACE = {
    "BERT": classifier(lambda: families.bert().config),
    "DeBERTa": classifier(lambda: families.deberta().config),
    "OPT on the left, with layer drop": classifier(opt_config, "left"),
    "Swin": swin,
    "Seq2Seq": seq2seq,
    "SFT": sft(),
    "SFT without padding": sft(padding_free=True, max_length=None, pad_to_multiple_of=8),
    "SFT packed": sft(packing=True, max_length=16),
    "DPO": dpo,
    "pairs": sentences(losses.CosineSimilarityLoss, score=[number % 3 / 2 for number in range(len(TEXTS))]),
    "SimCSE": sentences(losses.MultipleNegativesRankingLoss),
    "cached": sentences(lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)),
    "SimCSE across ranks": sentences(
        lambda model: losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    ),
    "cached across ranks": sentences(
        lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3, gather_across_devices=True)
    ),
}


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def hugging_face(case, folder, micro_batches=1, **settings):
    settings = {
        "output_dir": str(folder),
        "per_device_train_batch_size": BATCH // micro_batches // ranks(),
        "gradient_accumulation_steps": micro_batches,
        "max_steps": STEPS,
        "save_steps": STEPS // 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "ddp_find_unused_parameters": True,
    } | settings
    torch.manual_seed(0)
    return HUGGING_FACE[case](settings)


class Lit(lightning.LightningModule):
    """Has a library's model that gets two views at once, and a recurrent layer and a dropout of its own."""

    def __init__(self):
        super().__init__()
        self.encoder = transformers.OPTModel(opt_config())
        self.recurrent, self.drop = nn.GRU(16, 4, 2, batch_first=True, dropout=0.3), nn.Dropout(0.3)

    def training_step(self, batch):
        states = self.encoder(**{name: torch.cat([each] * 2) for name, each in batch.items()}).last_hidden_state
        views = [
            self.drop(self.recurrent(each[:, -2:].flatten(1).view(-1, 2, 16))[0][:, -1]) for each in states.chunk(2)
        ]
        return (views[0] - views[1] - 0.5).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def fit(folder, micro_batches=1, resumes=False, callbacks=None):
    """An epoch is half of the run, since Lightning starts its data again on a resume."""
    torch.manual_seed(0)
    module, data = Lit(), [tokenizer()(each) for each in TEXTS[: BATCH * STEPS // 2]]
    collator = transformers.DataCollatorWithPadding(tokenizer("left"))
    loader = torch.utils.data.DataLoader(data, BATCH // micro_batches // ranks(), collate_fn=collator)
    if ranks() > 1:
        sampler = torch.utils.data.DistributedSampler(data, ranks(), int(os.environ["RANK"]), shuffle=False)
        loader = torch.utils.data.DataLoader(data, loader.batch_size, sampler=sampler, collate_fn=collator)
    torch.manual_seed(99 if resumes else 1 + int(os.environ.get("RANK", 0)))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    lightning.Trainer(
        accelerator="cpu",
        devices=ranks(),
        strategy="ddp_find_unused_parameters_true" if ranks() > 1 else "auto",
        max_epochs=2,
        accumulate_grad_batches=micro_batches,
        callbacks=[*([Reproducible()] if callbacks is None else callbacks), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader, ckpt_path=Path(folder, "epoch=0.ckpt") if resumes else None)
    return module


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def train(case, folder, micro_batches=1, resumes=False, is_keyed=True, **settings):
    """Returns the weights at the end. A run that resumes needs an earlier one in its folder."""
    with contextlib.redirect_stdout(None):
        if case == "Lightning":
            return weights(fit(folder, micro_batches, resumes, None if is_keyed else []))
        trainer = hugging_face(case, folder, micro_batches, **settings)
        trainer = reproducible(trainer) if is_keyed else trainer
        trainer.train(resume_from_checkpoint=str(Path(folder, f"checkpoint-{STEPS // 2}")) if resumes else None)
        return weights(trainer.model)


if __name__ == "__main__":
    results = {case: train(case, Path(sys.argv[1], case), 1 if "across" in case else 2) for case in sys.argv[2:]}
    torch.save(results, Path(sys.argv[1], f"{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()
