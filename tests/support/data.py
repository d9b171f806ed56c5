"""Writing rows, and reading back what SFT would train on."""

import json
from itertools import groupby
from string import printable

from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.config import SFTDataConfig
from nemo_rl.data.converter import LengthLimit
from nemo_rl.data.prepare import prepare
from nemo_rl.data.sets import training_sets, validation_sets
from nemo_rl.data.sources import open_source
from nemo_rl.data.supervised import ExampleConverter
from tests.support.tiny import TEMPLATE

VOCABULARY = ["<s>", "</s>", "<end>", "<unk>", *printable, *"é€ж\u2028", " A"]


def write(path, rows):
    """Save rows as JSON Lines, and return the path as text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tokenizer(template=TEMPLATE, adds_bos=False):
    """A token per character, except " A". It pads with its end-of-sequence token."""
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(VOCABULARY)}, [(" ", "A")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<end>"])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def load(path, tokenizer=tokenizer(), max_length=1000, last_only=False, everything=False, keys=None, **data):  # noqa: B008
    """Prepare a file for SFT. `keys` go into `data.train`, and other keyword arguments into `data`."""
    config = SFTDataConfig(train={"data_path": str(path), **(keys or {})}, **data)
    converter = ExampleConverter(
        encoder=Encoder(tokenizer),
        limit=LengthLimit.stated(max_length),
        vocabulary=len(VOCABULARY),
        options=config.options,
        system_prompt=config.system_prompt,
        last_only=last_only,
        everything=everything,
    )
    return prepare(config, lambda _: converter)


def shown(prepared):
    """Show each example as text, with its targets in brackets and a bar between its sequences."""

    def show_sequence(sequence):
        parts = []
        for is_target, run in groupby(zip(sequence.ids, sequence.mask, strict=True), lambda pair: pair[1]):
            text = "".join(VOCABULARY[token] for token, _ in run)
            parts.append(f"[{text}]" if is_target else text)
        return "".join(parts)

    return ["|".join(map(show_sequence, example.sequences())) for example in prepared.train]


def open_train(config):
    return open_source(config, training_sets(config)[0])


def open_validation(config):
    return open_source(config, validation_sets(config)[0])
