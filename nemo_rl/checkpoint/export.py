"""A checkpoint as a Hugging Face folder. It runs in one process, on the CPU."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from nemo_rl.base.streams import say
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint, find_checkpoint
from nemo_rl.data.turn_ends import GENERATION_CONFIG, TurnEnds, end_ids, generation_settings
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import with_adapter
from nemo_rl.policy.stored import MODEL, as_user_error, read_into, stored_tensors


def export(name: str, out: str, adapter: bool = False, dtype: str = "float32", base_model: str | None = None) -> None:
    checkpoint, target = find_checkpoint(name), Path(out).expanduser().resolve()
    checkpoint.check_whole()
    lora = LoRAConfig(**checkpoint.record.config["policy"]["lora"])
    if (adapter or base_model) and not lora.enabled:
        raise UserError(f"{checkpoint.path} was trained without LoRA, so --adapter and --base-model do not apply.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Give another.")

    disable_progress_bar()
    if lora.enabled:
        model = _adapted(checkpoint, lora, base_model or checkpoint.record.starting_model)
        model = model if adapter else model.merge_and_unload()
    else:
        model = _whole(checkpoint)
    for parameter in model.parameters():  # buffers keep their precision, as they do in training
        parameter.data = parameter.data.to(getattr(torch, dtype))
    try:
        _write(model, checkpoint, target, adapter)
    except Exception as error:  # safetensors has an exception of its own for a full disk
        raise UserError(f"Cannot write {out} ({first_line(error)}).") from error
    say(f"Exported {'the adapter of ' * adapter}{checkpoint.path} to {out}.")


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    folder = str(checkpoint.path / STATE)
    with as_user_error(f"Cannot read the checkpoint in {folder}"):
        stored = {key: entry for key, entry in stored_tensors(folder).items() if key.startswith(MODEL)}
        weights = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        read_into(weights, folder, alone=True)
    return {key.removeprefix(MODEL): tensor for key, tensor in weights.items()}


def _whole(checkpoint: Checkpoint) -> Any:
    config, weights = pretrained.load_config(str(checkpoint.path / MODEL_FILES)), _weights(checkpoint)
    model = pretrained.skeleton(config)
    first = {parameter: name for name, parameter in model.named_parameters()}
    aliases = {name: first[p] for name, p in model.named_parameters(remove_duplicate=False) if name != first[p]}
    if aliases.keys() & weights.keys():  # the starting model had two tensors where its config ties them
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    parameters = {name: nn.Parameter(weights[name]) for name in (*first.values(), *aliases) if name in weights}
    tied = {alias: parameters[name] for alias, name in aliases.items()}
    model.load_state_dict(weights | tied | parameters, assign=True)
    return model


def _adapted(checkpoint: Checkpoint, lora: LoRAConfig, base_model: str) -> Any:
    remedy = "Give the model that the run started from as --base-model."
    try:
        base = pretrained.load_model(base_model, torch.float32)
    except UserError as error:
        raise UserError(f"The checkpoint holds only an adapter, and {base_model} does not load. {remedy}") from error
    if pretrained.fingerprint(base.parameters()) != checkpoint.record.starting_weights:
        raise UserError(f"{base_model} has other weights than the adapter was trained on. {remedy}")
    wrapped = with_adapter(base, lora)
    for name, tensor in _weights(checkpoint).items():
        base.get_parameter(name).data.copy_(tensor)
    return wrapped


def _write(model: Any, checkpoint: Checkpoint, target: Path, adapter: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        folder = Path(scratch, "export")
        if adapter:
            model.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # an empty model card
        else:
            model.generation_config = GenerationConfig()  # transformers refuses to save some that it will load
            model.save_pretrained(folder)
            (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        skipped = ["config.json", GENERATION_CONFIG] if adapter else ["config.json"]
        shutil.copytree(
            checkpoint.path / MODEL_FILES, folder, ignore=shutil.ignore_patterns(*skipped), dirs_exist_ok=True
        )
        if not adapter:
            _list_turn_ends(folder, model.config, checkpoint.record.config["policy"]["tokenizer"])
        folder.rename(target)


def _list_turn_ends(folder: Path, model_config: Any, tokenizer_keys: dict[str, Any]) -> None:
    """So that whoever serves the model stops where it was taught to."""
    tokenizer, file = AutoTokenizer.from_pretrained(folder), folder / GENERATION_CONFIG
    settings = generation_settings(file.read_bytes() if file.exists() else None, model_config)
    ends = end_ids(TurnEnds.of(tokenizer, tokenizer_keys.get("chat_template_kwargs", {})), tokenizer, settings)
    if settings.get("eos_token_id") not in (ends, *(ends if len(ends) == 1 else ())):
        file.write_text(json.dumps(settings | {"eos_token_id": ends}, indent=2))
