"""A few texts, with a tokenizer and an encoder for them."""

import contextlib
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(46)]
# Two samples are equal, and the lengths differ.
TEXTS = [" ".join(WORDS[(5 * n + 3 * at) % 46] for at in range(3 + n * 7 % 9)) for n in (0, *range(23))]


def tokenizer(side="right"):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<unk>"}
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, padding_side=side, model_input_names=inputs, **names
    )


@contextlib.contextmanager
def saved_encoder(config):
    with tempfile.TemporaryDirectory() as folder:
        encoder = transformers.BertModel(config)  # Its own way to save works only on rank 0.
        encoder.config.save_pretrained(folder)
        torch.save(encoder.state_dict(), Path(folder, "pytorch_model.bin"))
        tokenizer().save_pretrained(folder)
        yield folder
