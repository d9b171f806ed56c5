"""The model of a checkpoint, with what its starting model has to supply: a base, towers or unloaded tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.folder import STATE, Checkpoint
from nemo_rl.checkpoint.unloaded import plain_tensors
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import FACTORS, merged, target_layers, with_adapter
from nemo_rl.nn.reward_head import SCORE_WEIGHT, add_score_head, as_classifier
from nemo_rl.nn.towers import has_towers, renamer, tower_weights
from nemo_rl.nn.weight_files import StoredTensor
from nemo_rl.nn.weight_source import WeightSource
from nemo_rl.policy.stored.parts import MODEL
from nemo_rl.policy.stored.reader import StoredState

_REMEDY = "Give the model that the run started from as --base-model."


@dataclass(frozen=True)
class LazyModel:
    model: Any  # on the meta device
    read: Callable[[str], Tensor]  # one of its tensors, by name


class TrainedModel:
    def __init__(self, checkpoint: Checkpoint, config: PreTrainedConfig, lora: LoRAConfig, base: str | None) -> None:
        """`base` says where the starting model has moved to."""
        self._record, self._config, self._lora = checkpoint.record, config, lora
        self._state, self._trained = StoredState(checkpoint.path / STATE), pretrained.meta_model(config)
        self._names = {key.removeprefix(MODEL) for key in self._state.shapes if key.startswith(MODEL)}
        self.source, self._base = base or checkpoint.record.starting_model, None
        if lora.enabled:
            self._base = self._open_base("The checkpoint holds only an adapter")
            return
        try:
            self._base = self._open_base("The checkpoint holds only what was trained")
        except UserError as error:
            if base:
                raise
            if pretrained.leaves_towers_out(config):
                warn(f"Exporting the language model alone. {error}")

    @property
    def has_starting_model(self) -> bool:
        return self._base is not None

    @property
    def has_the_starting_towers(self) -> bool:
        return self._base is not None and has_towers(self._base.model.config)

    def language_model(self) -> LazyModel:
        """With any adapter merged into it. A checkpoint lacks the towers, or has them only as it computed."""
        base = self._base
        if base is None or not (self._lora.enabled or has_towers(self._config)):
            return LazyModel(self._as_saved(), self._stored)
        rename = renamer(self._trained, base.model)
        stored = {rename(name): name for name in self._names - tower_weights(self._trained)}
        layers = {f"{rename(layer)}.weight": layer for layer in self._layers()}

        def read(name: str) -> Tensor:
            if name not in layers:
                return self._stored(stored[name]) if name in stored else base.whole(name)
            down, up = (self._stored(layers[name] + factor) for factor in FACTORS)
            down, up = (up.T, down.T) if isinstance(self._trained.get_submodule(layers[name]), Conv1D) else (down, up)
            return merged(base.whole(name).float(), down, up, self._lora.scale)

        return LazyModel(base.model, read)

    def unloaded_tensors(self, dtype: torch.dtype) -> dict[str, StoredTensor]:
        """The starting model's tensors that training did not load. `dtype` is for any that are quantised."""
        return plain_tensors(self.source, self._base.unloaded, dtype) if self._base else {}

    def reward_model(self, pad_id: int | None) -> LazyModel:
        lazy = self.language_model()
        add_score_head(lazy.model)
        return replace(
            lazy,
            model=as_classifier(lazy.model, pad_id),
            read=lambda name: self._stored(name) if name == SCORE_WEIGHT else lazy.read(name),
        )

    def adapter(self, dtype: torch.dtype) -> Any:
        """peft's wrapper, around a base that has no values."""
        assert self._base is not None
        model, rename = self._base.model, renamer(self._trained, self._base.model)
        wrapped = with_adapter(model, self._lora, targets=list(map(rename, self._layers())))
        for name in (layer + factor for layer in self._layers() for factor in FACTORS):
            model.get_submodule(rename(name).removesuffix(".weight")).weight = nn.Parameter(
                self._stored(name).to(dtype)
            )
        return wrapped

    def _stored(self, name: str) -> Tensor:
        return self._state.whole(MODEL + name)

    def _layers(self) -> list[str]:
        return target_layers(self._trained, self._lora) if self._lora.enabled else []

    def _as_saved(self) -> Any:
        model = self._trained
        aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())
        for name in aliases & self._names:  # the starting model had two tensors where its config ties them
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(self._state.like(MODEL + name)))
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
        if has_towers(model.config):  # or transformers would leave out a prefix of the tower's, which vLLM needs
            model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
        return model

    def _open_base(self, why: str) -> WeightSource:
        """The model that the run started from, with its towers if its files have them."""
        leaves_towers_out = pretrained.leaves_towers_out(self._config)
        try:
            try:
                base = WeightSource(self.source, whole=True)
            except UserError as error:
                if not leaves_towers_out:
                    raise
                base = WeightSource(self.source)
                warn(f"Exporting the language model alone. {error}")
        except UserError as error:
            raise UserError(f"{why}, and {self.source} does not load. {_REMEDY}") from error
        if base.fingerprint(tower_weights(base.model) if leaves_towers_out else ()) != self._record.starting_weights:
            raise UserError(f"{self.source} has other weights than the run started from. {_REMEDY}")
        return base
