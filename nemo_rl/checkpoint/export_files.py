"""An export's config and tokenizer: the starting model's own files, with only the changes that training made."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig

from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.folder import MODEL_FILES, Checkpoint
from nemo_rl.checkpoint.source_files import (
    CONFIG,
    SOURCE_FILES,
    TOKENIZER_CONFIG,
    Files,
    config_files,
    tokenizer_files,
    write_files,
)
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained

_DTYPE_KEYS = ("dtype", "torch_dtype")
# Such as num_nextn_predict_layers and mtp_num_hidden_layers.
_PREDICTION_LAYERS = re.compile(r"(?=.*num).*(?:nextn|mtp).*(?:layers|modules)")
_PROBE = "A tokenizer's rules:  12,345 naïve 東京\n\tend. "


class ExportFiles:
    def __init__(self, checkpoint: Checkpoint, config: PreTrainedConfig, starting_model: str) -> None:
        """`config` is the checkpoint's. `starting_model` is read only if the checkpoint lacks its files."""
        self._config, self._saved = config, str(checkpoint.path / MODEL_FILES)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self._saved, trust_remote_code=False)
        tokenizer_name = checkpoint.record.config["policy"]["tokenizer"].get("name")
        self._config_source, self._tokenizer_source = starting_model, tokenizer_name or starting_model
        if (originals := Path(self._saved, SOURCE_FILES)).is_dir():
            self._config_source = self._tokenizer_source = str(originals)

    def write_tokenizer(self, folder: Path) -> None:
        """The original files, with the run's chat template."""
        original = _open_tokenizer(self._tokenizer_source)
        files = tokenizer_files(self._tokenizer_source)
        if original and original.chat_template != self.tokenizer.chat_template:
            files = _with_template(files, self.tokenizer.chat_template)
        if not (original and self._is_the_runs_tokenizer(files)):
            _warn_of_rewritten("tokenizer", self._tokenizer_source)
            files = tokenizer_files(self._saved)
        if TOKENIZER_CONFIG in files and _names_missing_code(settings := json.loads(files[TOKENIZER_CONFIG]), files):
            del settings["auto_map"]
            files[TOKENIZER_CONFIG] = _as_json(settings)
        write_files(files, folder)

    def write_config(self, folder: Path, model: Any, dtype: torch.dtype, has_unloaded_tensors: bool) -> None:
        """Write the config of `model`, which is what the export's weights are of.

        `has_unloaded_tensors` is false if the tensors that training does not load could not be copied.
        """
        files = self._config_files()
        original = json.loads(files[CONFIG])
        settings = json.loads(files[CONFIG])
        if type(model.config) is not type(self._config):  # the language model, without its towers
            settings = settings["text_config"] | {"model_type": model.config.model_type, "architectures": None}
            settings["tie_word_embeddings"] = model.config.tie_word_embeddings
        parts = [settings, *filter(None, map(settings.get, model.config.sub_configs))]
        for part in parts:
            part.pop("quantization_config", None)
            part |= {key: str(dtype).removeprefix("torch.") for key in _DTYPE_KEYS if key in part}
            if not has_unloaded_tensors:
                _drop_prediction_layers(part)
        settings.pop("transformers_weights", None)  # the name of the starting model's file
        if _names_missing_code(settings, files):
            del settings["auto_map"]
        is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        if is_classifier or not settings.get("architectures"):
            settings["architectures"] = [type(model).__name__]
        if is_classifier:
            _describe_score_head(settings, model.config.pad_token_id)
        elif _is_tied(self._config) and not model.all_tied_weights_keys:  # the starting model had two tensors
            for part in filter(None, (settings, settings.get("text_config"))):
                part["tie_word_embeddings"] = False
        write_files(files if settings == original else files | {CONFIG: _as_json(settings)}, folder)

    def _config_files(self) -> Files:
        with suppress(UserError):
            is_the_runs = _meaning(pretrained.load_config(self._config_source)) == _meaning(self._config)
            if is_the_runs and (files := config_files(self._config_source)):
                return files
        _warn_of_rewritten("config", self._config_source)
        return config_files(self._saved)

    def _is_the_runs_tokenizer(self, files: Files) -> bool:
        """Beside this model's config, which has a say in the tokenizer's class."""
        with tempfile.TemporaryDirectory() as scratch:
            write_files(config_files(self._saved) | files, Path(scratch))
            tokenizer = _open_tokenizer(scratch)
        return tokenizer is not None and _behaviour(tokenizer) == _behaviour(self.tokenizer)


def _open_tokenizer(name: str) -> Any:
    with suppress(Exception):  # each file has exceptions of its own
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return None


def _behaviour(tokenizer: Any) -> list[Any]:
    special = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]
    return [tokenizer.get_vocab(), special, tokenizer.chat_template, tokenizer.encode(_PROBE)]


def _meaning(config: PreTrainedConfig) -> Any:
    """The config's values, without those that only say where and how it was saved."""
    incidental = ("_name_or_path", "transformers_version", *_DTYPE_KEYS)
    return json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda part: {key: value for key, value in part.items() if key not in incidental},
    )


def _is_tied(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False) and pretrained.meta_model(config).all_tied_weights_keys)


def _with_template(files: Files, template: Any) -> Files:
    """Older versions of transformers read a template only from the tokenizer's config, and newer ones prefer a file."""
    if not isinstance(template, str):  # several templates, which a run cannot have set
        return files
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}")) | {"chat_template": template}
    others = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    return others | {TOKENIZER_CONFIG: _as_json(settings), "chat_template.jinja": template.encode()}


def _names_missing_code(settings: dict[str, Any], files: Files) -> bool:
    """Whether `auto_map` names a module that is not among the files. A run never downloads a model's code."""
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map")))
    return any(f"{module}.py" not in files for module in modules)


def _describe_score_head(settings: dict[str, Any], pad_id: int | None) -> None:
    settings.pop("num_labels", None)
    if len(settings.get("id2label") or {}) != 1:
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    for part in filter(None, (settings, settings.get("text_config"))):
        part["pad_token_id"] = pad_id


def _drop_prediction_layers(settings: dict[str, Any]) -> None:
    for key in [key for key, count in settings.items() if _PREDICTION_LAYERS.fullmatch(key) and count]:
        settings[key] = 0
        warn(
            f"Exporting with {key}=0: the layers for multi-token prediction are only in the starting model, which is "
            "gone or has changed. To keep them, give the model that the run started from as --base-model."
        )


def _warn_of_rewritten(what: str, source: str) -> None:
    warn(
        f"The run's original {what} is no longer at {source}. Exporting it as transformers 5 saves it, which "
        "transformers 4 may misread. If the starting model has moved, give it as --base-model."
    )


def _as_json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
