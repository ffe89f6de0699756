"""Ordinary jobs in the real trainers, each with what `reproducible` must say of it.

The models are tiny, with their families' own rates. The trainers have their default settings, as the libraries' example
scripts leave them: AdamW, a linear schedule, clipping, shuffling, and a last step that is short.
"""

import contextlib
import dataclasses
import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import accelerate
import lightning
import numpy as np
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, default_collate

import maskless.torch
from maskless.lightning import Reproducible
from maskless.torch import MasklessWarning
from maskless.transformers import reproducible
from texts import TEXTS, saved_encoder, tokenizer

BATCH, SAMPLES, EPOCHS = 8, 20, 2
# Another mask, or another weight, moves the weights by 5% or more of their whole change. Rounding stays below these.
TOLERANCE, TOLERANCE_IN_BFLOAT16 = 5e-3, 5e-2
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
ENCODER = SIZES | {"intermediate_size": 32}
OPT = SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 16}
LLAMA = ENCODER | {"num_key_value_heads": 2}
GPT2 = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "pad_token_id": 0}
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
WAV2VEC2 = ENCODER | {
    **{"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 4), "feat_extract_norm": "layer"},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "do_stable_layer_norm": True},
    **{"ctc_loss_reduction": "mean", "mask_time_length": 2},
}


class SetUp(NamedTuple):
    train: Callable  # It takes a folder and the accumulation, and returns the change in the weights, and the loss.
    says: str = ""  # The one warning or error must match this. If it is empty, the layouts must agree in silence.
    tolerance: float = TOLERANCE


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def weights(model):
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters() if x.requires_grad]
    return torch.cat([x.detach().flatten() for x in whole])


def in_trainer(make, **own):
    def train(folder, micro_batches):
        torch.manual_seed(0)
        settings = {
            "output_dir": str(folder),
            "per_device_train_batch_size": BATCH // micro_batches // ranks(),
            "gradient_accumulation_steps": micro_batches,
            "num_train_epochs": EPOCHS,
            "logging_steps": 1,
            **{"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "report_to": []},
        }
        trainer = make(settings | own)
        before = weights(trainer.model)
        reproducible(trainer).train()
        return weights(trainer.model) - before, sum(line.get("loss", 0) for line in trainer.state.log_history)

    return train


def model_for(task, family, **config):
    config = transformers.AutoConfig.for_model(family, **config)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def encoded(labels, count=SAMPLES):
    """`labels` gives a sample's further fields from its number and its tokens."""
    rows = [dict(tokenizer()(text)) for text in TEXTS[:count]]
    return [row | labels(number, row["input_ids"]) for number, row in enumerate(rows)]


def classes(number, tokens):
    return {"labels": int(number % 3 == 0)}


def next_tokens(number, tokens):
    return {"labels": list(tokens)}


def padding(side="right", **options):
    return lambda model: transformers.DataCollatorWithPadding(tokenizer(side), **options)


def padding_labels(side="right"):
    return lambda model: transformers.DataCollatorForSeq2Seq(tokenizer(side), model)


def job(model, data, collator=lambda model: None, trainer=transformers.Trainer, **own):
    def make(settings):
        made = model()
        return trainer(made, transformers.TrainingArguments(**settings), collator(made), data())

    return in_trainer(make, **own)


def classifier(family, sizes=ENCODER, **config):
    return partial(model_for, "SequenceClassification", family, **sizes | config)


def causal(family, sizes, **config):
    return partial(model_for, "CausalLM", family, **sizes | config)


def peft():
    """Only some set-ups need it, and it does not load beside the oldest transformers."""
    return importlib.import_module("peft")


def adapted(model, config):
    return lambda: peft().get_peft_model(model(), config())


def lora(task="CAUSAL_LM", targets="all-linear"):
    return lambda: peft().LoraConfig(task_type=task, lora_dropout=0.05, target_modules=targets)


def prompt():
    return peft().PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)


def prefix():
    return peft().PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)


def sharded_llama(settings):
    """Accelerate shards only on a GPU, but transformers can load a model in shards anywhere."""
    arguments, model = transformers.TrainingArguments(**settings), causal("llama", LLAMA, attention_dropout=0.1)()
    if ranks() > 1:
        model.config.save_pretrained(folder := settings["output_dir"])
        torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))
        model = type(model).from_pretrained(folder, distributed_config={"fsdp_size": ranks()})
        assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    return transformers.Trainer(model, arguments, padding_labels()(None), TOKENS())


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class WeighsClasses(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits, labels, torch.tensor([1.0, 3.0]))


def choices(model):
    def collate(rows):
        texts = [{"input_ids": row["input_ids"][: 2 + at] + row["input_ids"]} for row in rows for at in range(3)]
        batch = {name: x.view(len(rows), 3, -1) for name, x in tokenizer().pad(texts, return_tensors="pt").items()}
        return batch | {"labels": torch.tensor([row["labels"] for row in rows])}

    return collate


class PackedRoberta(nn.Module):
    """Attends within each sample of a flattened batch, as flash attention would."""

    def __init__(self):
        super().__init__()
        self.encoder = transformers.RobertaModel(transformers.RobertaConfig(**ENCODER), add_pooling_layer=False)

    def forward(self, input_ids, position_ids, labels):
        numbers = (position_ids == 2).cumsum(1)
        mask = torch.where(numbers[:, None, :, None] == numbers[:, None, None], 0.0, -1e9)
        states = self.encoder(input_ids, attention_mask=mask, position_ids=position_ids).last_hidden_state
        return {"loss": states[position_ids == 2][:, :2].square().mean()}


def images():
    return [{"pixel_values": torch.randn(3, 16, 16), "labels": number % 2} for number in range(SAMPLES)]


class Augmented(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"pixel_values": row["pixel_values"].roll(int(torch.randint(4, ())), -1)}


def sounds():
    return [
        {"input_values": torch.randn(200 + 16 * (number % 5)), "labels": [1 + number % 7, 9, 11][: 1 + number % 3]}
        for number in range(SAMPLES)
    ]


def padded_sounds(rows):
    def padded(tensors, value=0):
        return pad_sequence([torch.as_tensor(x) for x in tensors], batch_first=True, padding_value=value)

    values = [row["input_values"] for row in rows]
    mask = padded([torch.ones(len(x), dtype=torch.long) for x in values])
    return {"input_values": padded(values), "attention_mask": mask, "labels": padded([r["labels"] for r in rows], -100)}


def whisper():
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    sizes = {"vocab_size": 50, "d_model": 16, "num_mel_bins": 12, "max_source_positions": 8, **SIDES, **tokens}
    return model_for("SpeechSeq2Seq", "whisper", dropout=0.1, **sizes)


def spoken(rows):
    labels = pad_sequence([torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=-100)
    return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}


def llava():
    vision = {"model_type": "clip_vision_model", **ENCODER, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama", **LLAMA}, image_token_index=1, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_images(number, tokens):
    tokens = [1] * 4 * (number % 4) + tokens
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": tokens}


def pictured(model):
    def collate(rows):
        batch = padding_labels()(None)(rows)
        count = int(batch["input_ids"].eq(1).sum()) // 4
        pixels = torch.cat([torch.arange(row["input_ids"].count(1) * 48.0).sin() for row in rows]).view(-1, 3, 8, 8)
        return {**batch, "pixel_values": pixels} if count else batch

    return collate


def in_trl(name, columns, model, adapter=lambda: None, **own):
    def make(settings):
        import datasets
        import trl

        arguments, data = getattr(trl, f"{name}Config")(**settings), datasets.Dataset.from_dict(columns)
        trainer = getattr(trl, f"{name}Trainer")
        return trainer(model(), args=arguments, train_dataset=data, processing_class=tokenizer(), peft_config=adapter())

    return in_trainer(make, **own)


def in_sentence_transformers(loss, columns, is_cross=False):
    def make(settings):
        import datasets
        import sentence_transformers as st
        from sentence_transformers import cross_encoder, sentence_transformer

        data = datasets.Dataset.from_dict(columns)
        with saved_encoder(transformers.BertConfig(**ENCODER)) as folder:
            model = st.CrossEncoder(folder, num_labels=1) if is_cross else st.SentenceTransformer(folder)
        package, name = (cross_encoder, "CrossEncoder") if is_cross else (sentence_transformer, "SentenceTransformer")
        arguments = getattr(package, f"{name}TrainingArguments")(**settings)
        return getattr(package, f"{name}Trainer")(model, arguments, data, loss=getattr(package.losses, loss)(model))

    return in_trainer(make)


def listed(count):
    documents = [[TEXTS[(number + at) % 24] for at in range(count(number))] for number in range(24)]
    return {"query": TEXTS, "docs": documents, "labels": [[1.0] + [0.0] * (len(own) - 1) for own in documents]}


class Module(lightning.LightningModule):
    def __init__(self, loss, **parts):
        super().__init__()
        self.loss, self.parts = loss, nn.ModuleDict(parts)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.parts, batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Manual(Module):
    def __init__(self, loss, **parts):
        super().__init__(loss, **parts)
        self.automatic_optimization, self.seen = False, 0

    def training_step(self, batch):
        self.toggle_optimizer(optimizer := self.optimizers())
        self.manual_backward(self.loss(self.parts, batch) * len(batch[0]) * ranks() / BATCH)
        self.seen += len(batch[0]) * ranks()
        if not self.seen % BATCH:
            optimizer.step()
            optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)


class Sharded(Module):
    mesh = 2, 1

    def configure_model(self):
        if ranks() > 1:
            fully_shard(self.parts.net, mesh=self.device_mesh["data_parallel"])


class Split(Sharded):
    mesh = 1, 2


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def points(count=SAMPLES):
    return [(torch.randn(6), number % 2) for number in range(count)]


def classified(parts, batch):
    return cross_entropy(parts.net(batch[0]), batch[1])


def lightning_trainer(micro_batches=1, callbacks=None, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [Reproducible()] if callbacks is None else callbacks
    layout = {"devices": ranks(), "accumulate_grad_batches": micro_batches, "max_epochs": EPOCHS}
    return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | layout | settings)


def own_sampler(data):
    return DistributedSampler(data, ranks(), int(os.environ.get("RANK", 0)))


def in_lightning(module, data=points, collate=default_collate, sampler=own_sampler, options=(), **own):
    def train(folder, micro_batches):
        torch.manual_seed(0)
        made, rows, settings = module(), data(), dict(own)
        size, before = BATCH // micro_batches // ranks(), weights(made)
        loader = DataLoader(rows, size, sampler=sampler(rows), collate_fn=collate, **dict(options))
        if isinstance(made, Sharded) and ranks() > 1:
            settings["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(*made.mesh)
        lightning_trainer(micro_batches if made.automatic_optimization else 1, **settings).fit(made, loader)
        return weights(made) - before, 0

    return train


def in_own_loop(word):
    """Runs the recipe in the docs that has this word."""

    def train(folder, micro_batches):
        page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text("utf-8")
        (recipe,) = [code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if word in code]
        torch.manual_seed(0)
        model, rows = mlp(), [(*row, index) for index, row in enumerate(points(3 * BATCH))]
        accelerate.state.AcceleratorState._reset_state()  # A trainer may have left its precision there.
        names = {
            **{"ml": maskless.torch, "Key": maskless.Key, "seed": 0, "step": 0, "loss_of": cross_entropy},
            **{"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "micro_batches": micro_batches},
            "accelerator": accelerate.Accelerator(cpu=True, gradient_accumulation_steps=micro_batches),
            "DistributedDataParallel": nn.parallel.DistributedDataParallel if ranks() > 1 else lambda model: model,
        }
        sampler, before = None if word == "accelerator" else own_sampler(rows), weights(model)
        exec(recipe, names | {"loader": DataLoader(rows, BATCH // micro_batches // ranks(), sampler=sampler)})
        return weights(model) - before, 0

    return train


@dataclasses.dataclass
class Points:
    x: torch.Tensor
    y: torch.Tensor


def of_views(joined, apart):
    def loss(parts, batch):
        first, second = apart(parts.net(joined(batch[0])))
        return (first - second - 1).square().mean()

    return lambda: Module(loss, net=mlp())


def tokens_first():
    layer = nn.TransformerEncoderLayer(6, 2, 16)
    return Module(lambda parts, batch: parts.net(batch)[0, :, 0].mean(), net=layer)


def two_views_of_texts():
    def loss(parts, batch):
        first, second = parts.net(**{name: x.repeat(2, 1) for name, x in batch.items()}).pooler_output.chunk(2)
        return (parts.drop(first) - second - 1).square().mean()

    return Module(loss, net=transformers.BertModel(transformers.BertConfig(**ENCODER)), drop=nn.Dropout(0.1))


def of_library(model):
    return lambda: Module(lambda parts, batch: parts.net(**batch).loss, net=model().train())


def graphs():
    return [(torch.randn(3 + number % 4, 6), torch.randn(2 + number % 5, 6)) for number in range(SAMPLES)]


def joined_graphs(rows):
    owners = [torch.cat([torch.full((len(row[at]),), number) for number, row in enumerate(rows)]) for at in (0, 1)]
    return *(torch.cat(part) for part in zip(*rows, strict=True)), *owners


def of_graphs(parts, batch):
    nodes, edges, node_owners, edge_owners = batch
    sums = torch.zeros(int(node_owners.max()) + 1, 2).index_add(0, node_owners, parts.nodes(nodes))
    return sums.index_add(0, edge_owners, parts.edges(edges)).square().mean()


def mixed_up(parts, batch):
    share = np.random.beta(1, 1)
    return classified(parts, (share * batch[0] + (1 - share) * batch[0].flip(0), batch[1]))


def two_rows_each(rows):
    return torch.stack([view for x, _ in rows for view in (x, -x)])


def packed_rows():
    return [
        {"input_ids": torch.arange(4, 12), "position_ids": torch.tensor([*range(3 + n % 3), *range(5 - n % 3)])}
        for n in range(SAMPLES)
    ]


def of_tokens():
    def loss(parts, batch):
        return parts.net(batch["input_ids"])[batch["position_ids"] == 1].square().mean()

    return Module(loss, net=nn.Sequential(nn.Embedding(50, 6), mlp()))


def padded_rows(side):
    return lambda rows: pad_sequence(rows, batch_first=True, padding_side=side)


def sequences():
    return [torch.randn(3 + number % 6, 6) for number in range(SAMPLES)]


def over_each_sample(parts, batch):
    is_real = batch.ne(0).all(2)
    return ((parts.net(batch).square().sum(2) * is_real).sum(1) / is_real.sum(1)).mean()


BERT, LABELLED, TOKENS = classifier("bert"), partial(encoded, classes), partial(encoded, next_tokens)
# On the left, a first token would be predicted from padding.
AFTER_THE_FIRST = partial(encoded, lambda _, tokens: {"labels": [-100, *tokens[1:]]})
PAIRS = {"first": TEXTS, "second": TEXTS[::-1]}
PREFERENCES = {"prompt": TEXTS[:SAMPLES], "chosen": [f" {x} " for x in TEXTS[4:]], "rejected": [" w1 w2 "] * SAMPLES}
LINES = {"text": [f"{text} " for text in TEXTS[:SAMPLES]]}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
SWIN = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
VIT = ENCODER | {"image_size": 16, "patch_size": 4, "hidden_dropout_prob": 0.1}
NOISE, MIXING = "draws (noise|random numbers)", "no sum or mean over samples"


def targets(number, tokens):
    return {"labels": tokens[: 1 + number % 5]}


SET_UPS = {
    "BERT classifier": SetUp(job(BERT, LABELLED, padding())),
    "BERT classifier, 21 samples": SetUp(job(BERT, partial(LABELLED, 21), padding())),
    "BERT classifier in bfloat16": SetUp(
        job(BERT, LABELLED, padding(pad_to_multiple_of=8), bf16=True), tolerance=TOLERANCE_IN_BFLOAT16
    ),
    "BERT classifier on a stream": SetUp(
        job(BERT, lambda: Stream(LABELLED(24)), padding(padding="max_length", max_length=16), max_steps=3)
    ),
    "BERT classifier with workers": SetUp(job(BERT, LABELLED, padding(), dataloader_num_workers=2)),
    "Llama with FSDP2": SetUp(in_trainer(sharded_llama)),
    "BERT classifier with label smoothing": SetUp(job(BERT, LABELLED, padding(), label_smoothing_factor=0.1)),
    "BERT classifier with class weights": SetUp(job(BERT, LABELLED, padding(), WeighsClasses), MIXING),
    "BERT classifier with class weights, in bfloat16": SetUp(
        job(BERT, LABELLED, padding(), WeighsClasses, bf16=True), MIXING
    ),
    "BERT classifier that drops the last batch": SetUp(
        job(BERT, LABELLED, padding(), dataloader_drop_last=True), "an epoch has 20 samples here, and 16"
    ),
    "BERT classifier with a new LoRA": SetUp(job(adapted(BERT, lora("SEQ_CLS", None)), LABELLED, padding())),
    "RoBERTa regression": SetUp(
        job(classifier("roberta", num_labels=1), partial(encoded, lambda n, _: {"labels": n / 20}), padding())
    ),
    "DistilBERT with several labels": SetUp(
        job(
            classifier("distilbert", hidden_dim=32, num_labels=3, problem_type="multi_label_classification"),
            partial(encoded, lambda n, _: {"labels": [float(n % k == 0) for k in (2, 3, 4)]}),
            padding(),
        )
    ),
    "DeBERTa classifier": SetUp(
        job(
            classifier("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=16),
            LABELLED,
            padding(),
        )
    ),
    "BERT tagger": SetUp(
        job(
            partial(model_for, "TokenClassification", "bert", **ENCODER),
            partial(encoded, lambda _, tokens: {"labels": [token % 2 if token % 5 else -100 for token in tokens]}),
            lambda model: transformers.DataCollatorForTokenClassification(tokenizer()),
        )
    ),
    "BERT question answering": SetUp(
        job(
            partial(model_for, "QuestionAnswering", "bert", **ENCODER),
            partial(encoded, lambda n, _: {"start_positions": n % 2, "end_positions": 2}),
            padding(padding="max_length", max_length=16),
        )
    ),
    "BERT question answering, padded by the batch": SetUp(
        job(
            partial(model_for, "QuestionAnswering", "bert", **ENCODER),
            partial(encoded, lambda n, _: {"start_positions": n % 2, "end_positions": 2}),
            padding(),
        ),
        MIXING,
    ),
    "BERT multiple choice": SetUp(job(partial(model_for, "MultipleChoice", "bert", **ENCODER), LABELLED, choices)),
    "BERT with masked words": SetUp(
        job(
            partial(model_for, "MaskedLM", "bert", **ENCODER),
            partial(encoded, lambda *_: {}),
            lambda model: transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5),
        ),
        NOISE,
    ),
    "RoBERTa packed from position 2": SetUp(
        job(PackedRoberta, TOKENS, lambda model: transformers.DataCollatorWithFlattening(position_ids_start=2))
    ),
    "GPT-2": SetUp(job(causal("gpt2", GPT2), TOKENS, padding_labels())),
    "GPT-2 with samples that have no labels": SetUp(
        job(
            causal("gpt2", GPT2),
            partial(
                encoded,
                lambda _, tokens: {"labels": [-100] * 4 + tokens[4:] if len(tokens) > 4 else [-100] * len(tokens)},
            ),
            padding_labels(),
        )
    ),
    "GPT-2 padded on the left": SetUp(job(causal("gpt2", GPT2), TOKENS, padding_labels("left")), "padding or other"),
    "GPT-2 padded on the left, in bfloat16": SetUp(
        job(causal("gpt2", GPT2), TOKENS, padding_labels("left"), bf16=True), "padding or other"
    ),
    "Llama with a new LoRA": SetUp(job(adapted(causal("llama", LLAMA), lora()), TOKENS, padding_labels())),
    "OPT classifier on the left, with layer drop": SetUp(
        job(classifier("opt", OPT, layerdrop=0.3), LABELLED, padding("left"), ddp_find_unused_parameters=True)
    ),
    "prompt tuning": SetUp(job(adapted(causal("gpt2", GPT2), prompt), TOKENS, padding_labels())),
    "prompt tuning on the left": SetUp(
        job(
            adapted(causal("opt", OPT), prompt),
            AFTER_THE_FIRST,
            padding_labels("left"),
        )
    ),
    "prompt tuning on the left, with attention dropout": SetUp(
        job(adapted(causal("opt", OPT, attention_dropout=0.1), prompt), AFTER_THE_FIRST, padding_labels("left")),
        r"self_attn .* padding_side to 'right'; or set the rate to 0 in \S*self_attn,",
    ),
    "prefix tuning on the left, with attention dropout": SetUp(
        job(adapted(causal("opt", OPT, attention_dropout=0.1), prefix), AFTER_THE_FIRST, padding_labels("left")),
        r"self_attn .* padding_side to 'right'",
    ),
    "T5": SetUp(
        job(
            partial(model_for, "Seq2SeqLM", "t5", **T5, decoder_start_token_id=0),
            partial(encoded, targets),
            padding_labels(),
        )
    ),
    "BART": SetUp(
        job(
            partial(model_for, "Seq2SeqLM", "bart", vocab_size=50, d_model=16, pad_token_id=0, **SIDES),
            partial(encoded, targets),
            padding_labels(),
        )
    ),
    "ViT": SetUp(job(partial(model_for, "ImageClassification", "vit", **VIT), images)),
    "ViT with augmentation": SetUp(
        job(partial(model_for, "ImageClassification", "vit", **VIT), lambda: Augmented(images()))
    ),
    "Swin": SetUp(job(partial(model_for, "ImageClassification", "swin", **SWIN), images)),
    "ResNet": SetUp(
        job(
            partial(model_for, "ImageClassification", "resnet", embedding_size=4, hidden_sizes=[8], depths=[1]), images
        ),
        "batch norm",
    ),
    "Wav2Vec2": SetUp(job(partial(model_for, "CTC", "wav2vec2", **WAV2VEC2), sounds, lambda _: padded_sounds), NOISE),
    "Wav2Vec2 without SpecAugment": SetUp(
        job(
            partial(model_for, "CTC", "wav2vec2", **WAV2VEC2, mask_time_prob=0.0),
            sounds,
            lambda _: padded_sounds,
            ddp_find_unused_parameters=True,
        )
    ),
    "Wav2Vec2 with an adapter's layer drop": SetUp(
        job(
            partial(
                model_for,
                "CTC",
                "wav2vec2",
                **WAV2VEC2,
                mask_time_prob=0.0,
                add_adapter=True,
                layerdrop=0.3,
                adapter_stride=1,
            ),
            lambda: [row | {"input_values": row["input_values"][:200]} for row in sounds()],
            lambda _: padded_sounds,
            ddp_find_unused_parameters=True,
        )
    ),
    "Whisper": SetUp(
        job(
            whisper,
            partial(encoded, lambda n, x: targets(n, x) | {"input_features": torch.randn(12, 16)}),
            lambda _: spoken,
        )
    ),
    "LLaVA with LoRA and 0 to 3 images": SetUp(
        job(
            adapted(llava, lora(None, ["q_proj"])), partial(encoded, with_images), pictured, remove_unused_columns=False
        ),
        r"vision_tower.* set the rate to 0 in \S*vision_tower\S*, and",
    ),
    "SFT with a new LoRA": SetUp(in_trl("SFT", LINES, causal("llama", LLAMA), lora())),
    "SFT without padding": SetUp(
        in_trl("SFT", LINES, causal("llama", LLAMA), lora(), padding_free=True, max_length=None)
    ),
    "SFT packed": SetUp(
        in_trl(
            "SFT", {"text": LINES["text"] * 4}, causal("llama", LLAMA), lora(), packing=True, max_length=16, max_steps=3
        )
    ),
    "DPO": SetUp(in_trl("DPO", PREFERENCES, causal("llama", LLAMA), lora(), disable_dropout=False, learning_rate=1e-3)),
    "reward model": SetUp(in_trl("Reward", PREFERENCES, classifier("bert", num_labels=1), disable_dropout=False)),
    "sentence pairs": SetUp(in_sentence_transformers("CosineSimilarityLoss", PAIRS | {"score": [0.0, 0.5, 1.0] * 8})),
    "sentences with negatives from the batch": SetUp(
        in_sentence_transformers("MultipleNegativesRankingLoss", PAIRS), MIXING
    ),
    "cross-encoder": SetUp(in_sentence_transformers("BinaryCrossEntropyLoss", PAIRS | {"label": [0, 1.0] * 12}, True)),
    "cross-encoder without labels": SetUp(
        in_sentence_transformers("MultipleNegativesRankingLoss", PAIRS, True), MIXING
    ),
    "cross-encoder on lists": SetUp(in_sentence_transformers("ListNetLoss", listed(lambda _: 3), True)),
    "cross-encoder on unequal lists": SetUp(
        in_sentence_transformers("ListNetLoss", listed(lambda number: 2 + number % 3), True), "set the rate to 0"
    ),
    "a loop with accelerate": SetUp(in_own_loop("accelerator")),
    "a loop with DDP": SetUp(in_own_loop("DistributedDataParallel")),
    "Lightning": SetUp(in_lightning(lambda: Module(classified, net=mlp()))),
    "Lightning, 21 samples and workers": SetUp(
        in_lightning(
            lambda: Module(classified, net=mlp()),
            partial(points, 21),
            options={"num_workers": 1, "persistent_workers": True},
        )
    ),
    "Lightning on a stream": SetUp(
        in_lightning(lambda: Module(classified, net=mlp()), lambda: Stream(points(21)), sampler=lambda _: None)
    ),
    "Lightning with FSDP2": SetUp(in_lightning(lambda: Sharded(classified, net=mlp()))),
    "Lightning in bfloat16": SetUp(
        in_lightning(lambda: Module(classified, net=mlp()), precision="bf16-mixed"), tolerance=TOLERANCE_IN_BFLOAT16
    ),
    "Lightning with a summed loss": SetUp(
        in_lightning(lambda: Module(lambda parts, batch: classified(parts, batch) * len(batch[0]), net=mlp()))
    ),
    "Lightning by hand": SetUp(in_lightning(lambda: Manual(classified, net=mlp()), partial(points, 16))),
    "Lightning with a dataclass": SetUp(
        in_lightning(
            lambda: Module(lambda parts, batch: classified(parts, (batch.x, batch.y)), net=mlp()),
            collate=lambda rows: Points(*default_collate(rows)),
        )
    ),
    "Lightning with tokens first": SetUp(
        in_lightning(tokens_first, lambda: list(torch.randn(SAMPLES, 3, 6)), lambda rows: torch.stack(rows, 1))
    ),
    "Lightning with two views joined": SetUp(in_lightning(of_views(lambda x: torch.cat([x, x]), lambda y: y.chunk(2)))),
    "Lightning with two views in turn": SetUp(
        in_lightning(of_views(lambda x: x.repeat_interleave(2, 0), lambda y: (y[::2], y[1::2])))
    ),
    "Lightning with two views from the collator": SetUp(
        in_lightning(lambda: Module(lambda parts, x: parts.net(x).square().mean(), net=mlp()), collate=two_rows_each)
    ),
    "Lightning that shuffles": SetUp(in_lightning(lambda: Module(classified, net=mlp()), sampler=RandomSampler)),
    "Lightning with packed rows": SetUp(in_lightning(of_tokens, packed_rows)),
    "Lightning packed by the collator": SetUp(
        in_lightning(of_tokens, partial(encoded, lambda *_: {}), transformers.DataCollatorWithFlattening())
    ),
    "Lightning with tensor parallelism": SetUp(in_lightning(lambda: Split(classified, net=mlp()))),
    "Lightning with two views of texts": SetUp(
        in_lightning(two_views_of_texts, partial(encoded, lambda *_: {}), padding()(None))
    ),
    "Lightning with a new LoRA": SetUp(
        in_lightning(of_library(adapted(BERT, lora("SEQ_CLS", None))), LABELLED, padding()(None))
    ),
    "Lightning with a mean over tokens": SetUp(
        in_lightning(of_library(causal("gpt2", GPT2)), TOKENS, padding_labels()(None)), "mean over each micro-batch's"
    ),
    "Lightning with a batch norm": SetUp(
        in_lightning(lambda: Module(classified, net=mlp(nn.BatchNorm1d(16)))), "batch norm"
    ),
    "Lightning with mixup": SetUp(in_lightning(lambda: Module(mixed_up, net=mlp())), NOISE),
    "Lightning with sequences": SetUp(
        in_lightning(lambda: Module(over_each_sample, net=mlp()), sequences, padded_rows("right"))
    ),
    "Lightning with sequences on the left": SetUp(
        in_lightning(lambda: Module(over_each_sample, net=mlp()), sequences, padded_rows("left")), r"parts\.net\.2 "
    ),
    "Lightning with a graph's edges": SetUp(
        in_lightning(lambda: Module(of_graphs, nodes=mlp(), edges=mlp()), graphs, joined_graphs), r"parts\.edges\.2"
    ),
}
# With two ranks these have a cause of their own.
ON_RANKS = {
    "BERT classifier, 21 samples": "an epoch has 24 samples here, and 21",
    "Lightning, 21 samples and workers": "an epoch has 22 samples here, and 21",
    "Lightning by hand": "unchecked.* manual optimisation weighs",
    "Lightning on a stream": "by itself",
    "Lightning that shuffles": "DistributedSampler of your own",
    "Lightning with packed rows": "each sample must be one sequence",
    "Lightning with tensor parallelism": "2 ranks that share each sample",
    "ViT with augmentation": "data set draws noise",
}


# The cross-encoders' losses in sentence-transformers 6.3 fail under DDP.
FOR_RANKS = [name for name in SET_UPS if not name.startswith("cross-encoder")]


class Outcome(NamedTuple):
    change: torch.Tensor | None
    loss: float
    said: list[str]


def outcome(name, micro_batches):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        try:
            change, loss, errors = *SET_UPS[name].train(folder, micro_batches), []
        except ValueError as error:
            change, loss, errors = None, 0, [str(error)]
    return Outcome(change, loss, [str(one.message) for one in caught if one.category is MasklessWarning] + errors)


def verdict(name, whole, split, says=None):
    """Returns what is wrong with the outcome in a split layout, or None."""
    says = SET_UPS[name].says if says is None else says
    if says:
        is_said = len(split.said) == 1 and re.search(says, split.said[0])
        return None if is_said else f"one message must match {says!r}, got {split.said}"
    if whole.said or split.said:
        return f"a false alarm: {whole.said + split.said}"
    gap, tolerance = (
        float((whole.change - split.change).abs().sum() / whole.change.abs().sum()),
        SET_UPS[name].tolerance,
    )
    if not gap < tolerance or abs(whole.loss - split.loss) > tolerance * abs(whole.loss) / 10:
        return f"silently unequal: weights by {gap:.1e} of their change, and losses of {whole.loss} and {split.loss}"
    return None


def on_two_ranks(script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]


def verdicts_on_ranks(names):
    with tempfile.TemporaryDirectory() as folder:
        on_two_ranks(__file__, folder, *names)
        found = torch.load(Path(folder, "0.pt"))
    return {name: verdict(name, outcome(name, 1), Outcome(*found[name]), ON_RANKS.get(name)) for name in names}


if __name__ == "__main__":  # This is one of two ranks.
    results = {name: tuple(outcome(name, 2)) for name in sys.argv[2:]}
    torch.save(results, Path(sys.argv[1], f"{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()
