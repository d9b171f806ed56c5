"""A checkpoint as a Hugging Face folder. It runs in one process, on the CPU."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from nemo_rl.base.streams import say
from nemo_rl.checkpoint.folder import MODEL_FILES, Checkpoint, find_checkpoint
from nemo_rl.checkpoint.trained_model import reward_model, trained_model
from nemo_rl.data.processor import TEMPLATE_FILE, processor_files
from nemo_rl.data.turn_ends import GENERATION_CONFIG, TurnEnds, end_ids, generation_settings
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.reward_head import scoring_pad_id
from nemo_rl.nn.towers import has_towers, renamer


def export(name: str, out: str, adapter: bool = False, dtype: str = "float32", base_model: str | None = None) -> None:
    checkpoint, target = find_checkpoint(name), Path(out).expanduser().resolve()
    checkpoint.check_whole()
    lora = LoRAConfig(**checkpoint.record.config["policy"]["lora"])
    config = pretrained.load_config(str(checkpoint.path / MODEL_FILES))
    if not lora.enabled and (adapter or (base_model and not has_towers(config))):
        raise UserError(f"{checkpoint.path} was trained without LoRA, so --adapter and --base-model do not apply.")
    if (scores := checkpoint.record.algorithm == "rm") and adapter:
        raise UserError(
            f"{checkpoint.path} has a scalar head besides its adapter. Export it merged, without --adapter."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Give another.")

    disable_progress_bar()
    source = base_model or checkpoint.record.starting_model
    model = trained_model(checkpoint, config, lora, base_model)
    model = model.merge_and_unload() if lora.enabled and not adapter else model
    # Earlier releases kept no processor files in a checkpoint, so they come from the starting model if that was read.
    processor = processor_files(source) if has_towers(model.config) and model.config.name_or_path == source else {}
    if scores:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.path / MODEL_FILES)
        model = reward_model(checkpoint, model, scoring_pad_id(tokenizer, config))
    for key, parameter in model.named_parameters():  # buffers keep their precision, as they do in training
        parameter.data = parameter.data.to(getattr(torch, dtype))
        if len(set(parameter.shape[1:])) > 1:  # transformers tells by its shape which way round a tensor is
            parameter.data = pretrained.as_published(config, key, parameter.data)
    for part in filter(None, (getattr(model.config, key) for key in model.config.sub_configs)):
        part.dtype = getattr(torch, dtype)
    try:
        _write(model, checkpoint, target, adapter, processor)
    except Exception as error:  # safetensors has an exception of its own for a full disk
        raise UserError(f"Cannot write {out} ({first_line(error)}).") from error
    say(f"Exported {'the adapter of ' * adapter}{checkpoint.path} to {out}.")


def _write(model: Any, checkpoint: Checkpoint, target: Path, adapter: bool, processor: Mapping[str, bytes]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        folder = Path(scratch, "export")
        if adapter:
            _write_adapter(model, folder)
        else:
            model.generation_config = GenerationConfig()  # transformers refuses to save some that it will load
            model.save_pretrained(folder)
            (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        generates = not adapter and model.can_generate()
        skipped = ["config.json"] if generates else ["config.json", GENERATION_CONFIG]
        shutil.copytree(
            checkpoint.path / MODEL_FILES, folder, ignore=shutil.ignore_patterns(*skipped), dirs_exist_ok=True
        )
        for file, content in processor.items():
            (folder / file).write_bytes(content)
        keys = checkpoint.record.config["policy"]["tokenizer"]
        if keys.get("chat_template") or keys.get("name"):  # a processor would prefer this file to the run's template
            (folder / TEMPLATE_FILE).unlink(missing_ok=True)
        if generates:
            _list_turn_ends(folder, model.config, keys)
        folder.rename(target)


def _write_adapter(wrapped: Any, folder: Path) -> None:
    """Where the base also loads as a class without towers, each factor gets its name in that class too.

    peft would otherwise warn of missing keys there, and go on without the adapter.
    """
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    base, file, prefix = wrapped.get_base_model(), folder / "adapter_model.safetensors", "base_model.model."
    if pretrained.leaves_towers_out(base.config):
        rename = renamer(base, pretrained.skeleton(base.config))
        factors = {name.removeprefix(prefix): own for name, own in load(file.read_bytes()).items()}
        factors |= {rename(name): own.clone() for name, own in factors.items()}
        save_file({prefix + name: own for name, own in factors.items()}, file, {"format": "pt"})
        settings, targets = wrapped.active_peft_config, {name.rpartition(".lora_")[0] for name in factors}
        settings.target_modules, settings.inference_mode = targets, True
        endings = tuple(f".{target}" for target in targets)  # peft matches by ending, and so may match a tower's layer
        if {name for name, _ in base.named_modules() if name.endswith(endings)} - targets:
            settings.target_modules = "|".join(map(re.escape, sorted(targets)))  # a pattern must match the whole name
        settings.save_pretrained(folder)


def _list_turn_ends(folder: Path, model_config: Any, tokenizer_keys: dict[str, Any]) -> None:
    """So that whoever serves the model stops where it was taught to."""
    tokenizer, file = AutoTokenizer.from_pretrained(folder), folder / GENERATION_CONFIG
    settings = generation_settings(file.read_bytes() if file.exists() else None, model_config)
    ends = end_ids(TurnEnds.of(tokenizer, tokenizer_keys.get("chat_template_kwargs", {})), tokenizer, settings)
    if settings.get("eos_token_id") not in (ends, *(ends if len(ends) == 1 else ())):
        file.write_text(json.dumps(settings | {"eos_token_id": ends}, indent=2))
