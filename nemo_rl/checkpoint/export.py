"""A checkpoint as a Hugging Face folder. It runs in one process, on the CPU, and never holds the model."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from nemo_rl.base.streams import say
from nemo_rl.chat.processor import TEMPLATE_FILE, model_file, processor_files
from nemo_rl.chat.turn_ends import GENERATION_CONFIG, TurnEnds, end_ids, generation_settings
from nemo_rl.checkpoint.export_files import ExportFiles
from nemo_rl.checkpoint.folder import MODEL_FILES, find_checkpoint
from nemo_rl.checkpoint.shards import write_shards
from nemo_rl.checkpoint.source_files import write_files
from nemo_rl.checkpoint.trained_model import TrainedModel
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.reward_head import scoring_pad_id
from nemo_rl.nn.towers import renamer


def export(
    name: str,
    out: str,
    adapter: bool = False,
    dtype: str = "float32",
    base_model: str | None = None,
    shard_bytes: int = 5 * 10**9,
) -> None:
    checkpoint, target = find_checkpoint(name), Path(out).expanduser().resolve()
    checkpoint.check_whole()
    lora = LoRAConfig(**checkpoint.record.config["policy"]["lora"])
    config = pretrained.load_config(str(checkpoint.path / MODEL_FILES))
    if adapter and not lora.enabled:
        raise UserError(f"{checkpoint.path} was trained without LoRA, so it has no adapter. Leave out --adapter.")
    if (scores := checkpoint.record.algorithm == "rm") and adapter:
        raise UserError(
            f"{checkpoint.path} has a scalar head besides its adapter. Export it merged, without --adapter."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Give another.")

    trained, precision = TrainedModel(checkpoint, config, lora, base_model), getattr(torch, dtype)
    model_files, keys = checkpoint.path / MODEL_FILES, checkpoint.record.config["policy"]["tokenizer"]
    files = ExportFiles(checkpoint, config, trained.source)
    processor = processor_files(str(model_files))
    if trained.has_the_starting_towers:  # a checkpoint of release 9a27119 has no processor files
        processor |= processor_files(trained.source)
    if keys.get("chat_template") or keys.get("name"):  # a processor would prefer this file to the run's template
        processor.pop(TEMPLATE_FILE, None)
    with _new_folder(target, out) as folder:
        folder.mkdir()
        files.write_tokenizer(folder)
        write_files(processor, folder)
        if adapter:
            _write_adapter(trained.adapter(precision), folder)
        else:
            lazy = trained.reward_model(scoring_pad_id(files.tokenizer, config)) if scores else trained.language_model()
            write_shards(lazy, trained.unloaded_tensors(precision), folder, precision, shard_bytes)
            files.write_config(folder, lazy.model, precision, has_unloaded_tensors=trained.has_starting_model)
            if not scores:
                _write_generation_config(folder, model_files, files.tokenizer, lazy.model.config, keys)
    say(f"Exported {'the adapter of ' * adapter}{checkpoint.path} to {out}.")


@contextmanager
def _new_folder(target: Path, name: str) -> Iterator[Path]:
    """A path to make a folder at, which becomes `target` if the block ends well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            yield Path(scratch, "export")
            Path(scratch, "export").rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {name} ({first_line(error)}).") from error


def _write_adapter(wrapped: Any, folder: Path) -> None:
    """Where the base also loads as a class without towers, each factor gets its name in that class too.

    peft would otherwise warn of missing keys there, and go on without the adapter.
    """
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    base, file, prefix = wrapped.get_base_model(), folder / "adapter_model.safetensors", "base_model.model."
    if pretrained.leaves_towers_out(base.config):
        rename = renamer(base, pretrained.meta_model(base.config))
        factors = {name.removeprefix(prefix): own for name, own in load(file.read_bytes()).items()}
        factors |= {rename(name): own.clone() for name, own in factors.items()}
        save_file({prefix + name: own for name, own in factors.items()}, file, {"format": "pt"})
        settings, targets = wrapped.active_peft_config, {name.rpartition(".lora_")[0] for name in factors}
        settings.target_modules, settings.inference_mode = targets, True
        endings = tuple(f".{target}" for target in targets)  # peft matches by ending, and so may match a tower's layer
        if {name for name, _ in base.named_modules() if name.endswith(endings)} - targets:
            settings.target_modules = "|".join(map(re.escape, sorted(targets)))  # a pattern must match the whole name
        settings.save_pretrained(folder)


def _write_generation_config(
    folder: Path, model_files: Path, tokenizer: Any, model_config: Any, tokenizer_keys: dict[str, Any]
) -> None:
    """The starting model's, with the ids that end a turn, so that a server stops the model where it was taught to."""
    content = model_file(str(model_files), GENERATION_CONFIG)
    settings = generation_settings(content, model_config)
    ends = end_ids(TurnEnds.of(tokenizer, tokenizer_keys.get("chat_template_kwargs", {})), tokenizer, settings)
    if settings.get("eos_token_id") not in (ends, *(ends if len(ends) == 1 else ())):
        content = json.dumps(settings | {"eos_token_id": ends}, indent=2).encode()
    if content:
        (folder / GENERATION_CONFIG).write_bytes(content)
