"""A checkpoint as a Hugging Face folder. It runs in one process, on the CPU."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils.logging import disable_progress_bar

from nemo_rl.base.streams import say, warn
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint, find_checkpoint
from nemo_rl.data.processor import TEMPLATE_FILE, processor_files
from nemo_rl.data.turn_ends import GENERATION_CONFIG, TurnEnds, end_ids, generation_settings
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import FACTORS, target_layers, with_adapter
from nemo_rl.nn.towers import has_towers, renamer, tower_weights
from nemo_rl.policy.stored import MODEL, as_user_error, read_into, stored_tensors

_REMEDY = "Give the model that the run started from as --base-model."


def export(name: str, out: str, adapter: bool = False, dtype: str = "float32", base_model: str | None = None) -> None:
    checkpoint, target = find_checkpoint(name), Path(out).expanduser().resolve()
    checkpoint.check_whole()
    lora = LoRAConfig(**checkpoint.record.config["policy"]["lora"])
    config = pretrained.load_config(str(checkpoint.path / MODEL_FILES))
    if not lora.enabled and (adapter or (base_model and not has_towers(config))):
        raise UserError(f"{checkpoint.path} was trained without LoRA, so --adapter and --base-model do not apply.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Give another.")

    disable_progress_bar()
    source = base_model or checkpoint.record.starting_model
    if lora.enabled:
        model = _adapted(checkpoint, config, lora, source)
        model = model if adapter else model.merge_and_unload()
    elif has_towers(config):
        model = _with_towers(checkpoint, config, source, is_given=bool(base_model))
    else:
        model = _as_saved(checkpoint, config)
    processor = processor_files(source) if has_towers(model.config) and model.config.name_or_path == source else {}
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


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    folder = str(checkpoint.path / STATE)
    with as_user_error(f"Cannot read the checkpoint in {folder}"):
        stored = {key: entry for key, entry in stored_tensors(folder).items() if key.startswith(MODEL)}
        weights = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        read_into(weights, folder, alone=True)
    return {key.removeprefix(MODEL): tensor for key, tensor in weights.items()}


def _as_saved(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    model, weights = pretrained.skeleton(config), _weights(checkpoint)
    first = {parameter: name for name, parameter in model.named_parameters()}
    aliases = {name: first[p] for name, p in model.named_parameters(remove_duplicate=False) if name != first[p]}
    if aliases.keys() & weights.keys():  # the starting model had two tensors where its config ties them
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    parameters = {name: nn.Parameter(weights[name]) for name in (*first.values(), *aliases) if name in weights}
    tied = {alias: parameters[name] for alias, name in aliases.items()}
    model.load_state_dict(weights | tied | parameters, assign=True)
    return model


def _with_towers(checkpoint: Checkpoint, config: PreTrainedConfig, source: str, is_given: bool) -> Any:
    """The starting model with the trained tensors in it. A checkpoint lacks the towers, or has them as it computed."""
    trained = pretrained.skeleton(config)
    try:
        model = _base(checkpoint, config, source, "The towers are not trained")
    except UserError as error:
        if is_given:
            raise
        if pretrained.leaves_towers_out(config):
            warn(f"Exporting the language model alone. {error}")
        model = _as_saved(checkpoint, config)
        if has_towers(model.config):  # or transformers would leave out a prefix of the tower's, which vLLM needs
            model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
        return model
    rename, own, frozen = renamer(trained, model), model.state_dict(), tower_weights(trained)
    folder = str(checkpoint.path / STATE)
    with as_user_error(f"Cannot read the checkpoint in {folder}"):
        names = {key.removeprefix(MODEL) for key in stored_tensors(folder) if key.startswith(MODEL)}
        read_into({MODEL + name: own[rename(name)] for name in names - frozen}, folder, alone=True)
    return model


def _adapted(checkpoint: Checkpoint, config: PreTrainedConfig, lora: LoRAConfig, source: str) -> Any:
    trained, base = (
        pretrained.skeleton(config),
        _base(checkpoint, config, source, "The checkpoint holds only an adapter"),
    )
    rename, layers, weights = renamer(trained, base), target_layers(trained, lora), _weights(checkpoint)
    wrapped = with_adapter(base, lora, targets=[rename(layer) for layer in layers])
    for name in (layer + factor for layer in layers for factor in FACTORS):
        base.get_parameter(rename(name)).data.copy_(weights[name])
    return wrapped


def _base(checkpoint: Checkpoint, config: PreTrainedConfig, source: str, why: str) -> Any:
    """Load the model that the run started from, with its towers if its files have them."""
    try:
        try:
            base = pretrained.load_model(source, torch.float32, whole=True)
        except UserError as error:
            if not pretrained.leaves_towers_out(config):
                raise
            base = pretrained.load_model(source, torch.float32)
            warn(f"Exporting the language model alone. {error}")
    except UserError as error:
        raise UserError(f"{why}, and {source} does not load. {_REMEDY}") from error
    unseen = tower_weights(base) if pretrained.leaves_towers_out(config) else set()
    seen = (parameter for name, parameter in base.named_parameters() if name not in unseen)
    if pretrained.fingerprint(seen) != checkpoint.record.starting_weights:
        raise UserError(f"{source} has other weights than the run started from. {_REMEDY}")
    return base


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
        skipped = ["config.json", GENERATION_CONFIG] if adapter else ["config.json"]
        shutil.copytree(
            checkpoint.path / MODEL_FILES, folder, ignore=shutil.ignore_patterns(*skipped), dirs_exist_ok=True
        )
        for file, content in processor.items():
            (folder / file).write_bytes(content)
        keys = checkpoint.record.config["policy"]["tokenizer"]
        if keys.get("chat_template") or keys.get("name"):  # a processor would prefer this file to the run's template
            (folder / TEMPLATE_FILE).unlink(missing_ok=True)
        if not adapter:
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
        wrapped.active_peft_config.target_modules = {name.rpartition(".lora_")[0] for name in factors}
        wrapped.active_peft_config.inference_mode = True
        wrapped.active_peft_config.save_pretrained(folder)


def _list_turn_ends(folder: Path, model_config: Any, tokenizer_keys: dict[str, Any]) -> None:
    """So that whoever serves the model stops where it was taught to."""
    tokenizer, file = AutoTokenizer.from_pretrained(folder), folder / GENERATION_CONFIG
    settings = generation_settings(file.read_bytes() if file.exists() else None, model_config)
    ends = end_ids(TurnEnds.of(tokenizer, tokenizer_keys.get("chat_template_kwargs", {})), tokenizer, settings)
    if settings.get("eos_token_id") not in (ends, *(ends if len(ends) == 1 else ())):
        file.write_text(json.dumps(settings | {"eos_token_id": ends}, indent=2))
