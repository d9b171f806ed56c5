"""The files of an export other than its weights: config, generation config, tokenizer and processor.

Each is the starting model's original file, with only the changes that training made. source_files.py says why.
"""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig

from nemo_rl.chat.model_files import GENERATION_CONFIG, TEMPLATE_FILE, generation_settings, model_file, processor_files
from nemo_rl.chat.turn_ends import TurnEnds, end_ids
from nemo_rl.checkpoint.export_processor import with_settings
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
from nemo_rl.compat.transformers_saving import PROVENANCE_KEYS
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained

_DTYPE_KEYS = ("dtype", "torch_dtype")
# The config keys that count layers for multi-token prediction: num_nextn_predict_layers, mtp_num_hidden_layers, ...
_PREDICTION_LAYER_KEY = re.compile(r"(?=.*num).*(?:nextn|mtp).*(?:layers|modules)")
# Two tokenizers count as the same only if they encode this text alike.
_PROBE_TEXT = "A tokenizer's rules:  12,345 naïve 東京\n\tend. "


class ExportFiles:
    """Writes the small files of one checkpoint's export."""

    def __init__(
        self, checkpoint: Checkpoint, config: PreTrainedConfig, starting_model: str, warn: Callable[[str], None]
    ) -> None:
        """
        Args:
            checkpoint: The checkpoint to export.
            config: The transformers config in the checkpoint.
            starting_model: The model that the run started from. Its files are read only where the checkpoint lacks
                copies of them.
            warn: Gets a message for each file that cannot be exported as it should be.
        """
        self._config = config
        self._starting_model = starting_model
        self._warn = warn
        self._saved_folder = str(checkpoint.path / MODEL_FILES)  # has the files as transformers saved them in the run
        self._tokenizer_section = checkpoint.record.config["policy"].get("tokenizer", {})
        self._processor_kwargs = checkpoint.record.config["policy"].get("processor_kwargs", {})
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self._saved_folder, trust_remote_code=False)
        # Where the original files are.
        copies = Path(self._saved_folder, SOURCE_FILES)
        if copies.is_dir():
            self._config_source = str(copies)
            self._tokenizer_source = str(copies)
        else:
            self._config_source = starting_model
            self._tokenizer_source = self._tokenizer_section.get("name") or starting_model

    def write_tokenizer(self, folder: Path) -> None:
        """Write the original tokenizer files, with the run's chat template."""
        original = _try_open_tokenizer(self._tokenizer_source)
        files = tokenizer_files(self._tokenizer_source)
        if original and original.chat_template != self.tokenizer.chat_template:
            files = _with_template(files, self.tokenizer.chat_template)
        if not (original and self._loads_as_trained_tokenizer(files)):
            self._warn_original_is_gone("tokenizer", self._tokenizer_source)
            files = tokenizer_files(self._saved_folder)
        if TOKENIZER_CONFIG in files:
            settings = json.loads(files[TOKENIZER_CONFIG])
            if _refers_to_missing_code(settings, files):
                del settings["auto_map"]
                files[TOKENIZER_CONFIG] = _as_json(settings)
        write_files(files, folder)

    def write_processor(self, folder: Path, has_starting_towers: bool) -> None:
        """Write the files of a multimodal model's processor, if there are any, with the run's `processor_kwargs`."""
        files = processor_files(self._saved_folder)
        if has_starting_towers:  # a checkpoint of release 9a27119 has no processor files
            files |= processor_files(self._starting_model)
        if self._tokenizer_section.get("chat_template") or self._tokenizer_section.get("name"):
            files.pop(TEMPLATE_FILE, None)  # a processor would prefer this file to the run's template
        if self._processor_kwargs:
            other_files = config_files(self._saved_folder) | tokenizer_files(self._saved_folder)
            if changed_files := with_settings(files, self._processor_kwargs, self._config, other_files):
                files = changed_files
            else:
                self._warn(
                    f"The processor's files cannot hold policy.processor_kwargs={json.dumps(self._processor_kwargs)}. "
                    "Give these settings again wherever the exported model reads images."
                )
        write_files(files, folder)

    def write_config(
        self, folder: Path, model: Any, dtype: torch.dtype, *, is_classifier: bool, has_unloaded_tensors: bool
    ) -> None:
        """Write the original config, changed to describe the exported weights.

        Args:
            folder: The export's folder.
            model: The model whose weights are exported, on the meta device.
            dtype: The dtype of the exported weights.
            is_classifier: Whether `model` is a sequence classifier, rather than a causal LM.
            has_unloaded_tensors: False if the tensors that training does not load could not be copied.
        """
        files = self._original_config_files()
        settings = json.loads(files[CONFIG])
        if type(model.config) is not type(self._config):  # the language model is exported without its towers
            settings = settings["text_config"] | {"model_type": model.config.model_type, "architectures": None}
            settings["tie_word_embeddings"] = model.config.tie_word_embeddings

        sub_configs = [settings[name] for name in model.config.sub_configs if settings.get(name)]
        for section in (settings, *sub_configs):
            section.pop("quantization_config", None)
            section |= {key: str(dtype).removeprefix("torch.") for key in _DTYPE_KEYS if key in section}
            if not has_unloaded_tensors:
                self._drop_prediction_layers(section)
        settings.pop("transformers_weights", None)  # it names the starting model's weight file
        if _refers_to_missing_code(settings, files):
            del settings["auto_map"]

        if is_classifier or not settings.get("architectures"):
            settings["architectures"] = [type(model).__name__]
        if is_classifier:
            _describe_score_head(settings, model.config.pad_token_id)
        elif _ties_embeddings(self._config) and not model.all_tied_weights_keys:
            # The starting model had two tensors, although its config ties them.
            _set_for_language_model(settings, "tie_word_embeddings", False)

        if settings != json.loads(files[CONFIG]):
            files[CONFIG] = _as_json(settings)
        write_files(files, folder)

    def write_generation_config(self, folder: Path, model_config: PreTrainedConfig) -> None:
        """Write the original generation config, with the ids that end a turn of the run's chat template.

        A server then stops the model where training taught it to stop.
        """
        content = model_file(self._saved_folder, GENERATION_CONFIG)
        settings = generation_settings(content, model_config)
        turn_ends = TurnEnds.of(self.tokenizer, self._tokenizer_section.get("chat_template_kwargs", {}))
        stop_ids = end_ids(turn_ends, self.tokenizer, settings)
        if stop_ids not in (settings.get("eos_token_id"), [settings.get("eos_token_id")]):  # it is a list, or one id
            content = json.dumps(settings | {"eos_token_id": stop_ids}, indent=2).encode()
        if content:
            (folder / GENERATION_CONFIG).write_bytes(content)

    def _original_config_files(self) -> Files:
        """Read the original config, or the config as transformers saved it if the original is gone or has changed."""
        with suppress(UserError):
            if _config_values(pretrained.load_config(self._config_source)) == _config_values(self._config):
                files = config_files(self._config_source)
                if files:
                    return files
        self._warn_original_is_gone("config", self._config_source)
        return config_files(self._saved_folder)

    def _loads_as_trained_tokenizer(self, files: Files) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            # The model's config goes beside the files, because it helps to determine the tokenizer's class.
            write_files(config_files(self._saved_folder) | files, Path(scratch))
            tokenizer = _try_open_tokenizer(scratch)
        return tokenizer is not None and _tokenizer_behaviour(tokenizer) == _tokenizer_behaviour(self.tokenizer)

    def _drop_prediction_layers(self, settings: dict[str, Any]) -> None:
        for key, count in settings.items():
            if _PREDICTION_LAYER_KEY.fullmatch(key) and count:
                settings[key] = 0
                self._warn(
                    f"Exporting with {key}=0: the layers for multi-token prediction are only in the starting model, "
                    "which is gone or has changed. To keep them, give the model that the run started from as "
                    "--base-model."
                )

    def _warn_original_is_gone(self, kind: str, source: str) -> None:
        self._warn(
            f"The run's original {kind} is no longer at {source}. Exporting it as transformers 5 saves it, which "
            "transformers 4 may misread. If the starting model has moved, give it as --base-model."
        )


def _try_open_tokenizer(name: str) -> Any:
    with suppress(Exception):  # each kind of tokenizer file fails with different exceptions
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return None


def _tokenizer_behaviour(tokenizer: Any) -> list[Any]:
    """What is compared to tell whether two tokenizers are the same."""
    special_tokens = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]
    return [tokenizer.get_vocab(), special_tokens, tokenizer.chat_template, tokenizer.encode(_PROBE_TEXT)]


def _config_values(config: PreTrainedConfig) -> Any:
    """The config's values, without those that say only where and how it was saved."""
    ignored = (*PROVENANCE_KEYS, *_DTYPE_KEYS)
    return json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda section: {key: value for key, value in section.items() if key not in ignored},
    )


def _ties_embeddings(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False) and pretrained.meta_model(config).all_tied_weights_keys)


def _with_template(files: Files, template: Any) -> Files:
    """Put a chat template both in the tokenizer's config, where old transformers reads it, and in its own file."""
    if not isinstance(template, str):  # a dict of several templates, which a run cannot have set
        return files
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}")) | {"chat_template": template}
    other_files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    return other_files | {TOKENIZER_CONFIG: _as_json(settings), "chat_template.jinja": template.encode()}


def _refers_to_missing_code(settings: dict[str, Any], files: Files) -> bool:
    """Whether `auto_map` names a module that is not among the files. A run never downloads a model's code."""
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map")))
    return any(f"{module}.py" not in files for module in modules)


def _describe_score_head(settings: dict[str, Any], pad_id: int | None) -> None:
    """Change a config to that of a classifier with one label."""
    settings.pop("num_labels", None)
    if len(settings.get("id2label") or {}) != 1:
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    _set_for_language_model(settings, "pad_token_id", pad_id)


def _set_for_language_model(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a key at the top of a config, and in its `text_config` if it has one."""
    settings[key] = value
    if settings.get("text_config"):
        settings["text_config"][key] = value


def _as_json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
