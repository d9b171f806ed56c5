"""The policy's LoRA adapter in vLLM 0.35.

vLLM's own LoRA layers *serve* the factors beside the base weights, as the trainer does. Where they cannot, a layer's
factors are *merged* into its weight as that arrives, with stochastic rounding.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from vllm import LLM
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name

from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig

# Closed lists, because vLLM declares LoRA for families in which it then fails to start (Phi-3) or to reload the base
# weights (GPT-OSS, Llama 4). Each family here has given the trainer's logprobs under an adapter.
SERVED_FAMILIES = (
    *("llama", "mistral", "mistral3", "mixtral", "granite", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
SERVED_LAYERS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
)
_IDENTITY: dict[str, Any] = {"lora_name": "policy", "lora_int_id": 1, "lora_path": "policy"}  # the path is never read


class VllmAdapter:
    """With LoRA disabled it has no layers, and passes all weights on as they are."""

    def __init__(self, model_config: Any, config: LoRAConfig) -> None:
        self._config, self._family = config, model_config.model_type
        self._model, self._as_stored = pretrained.meta_model(model_config), pretrained.as_stored(model_config)
        self.shapes = lora.factor_shapes(self._model, config)
        # The adapted layers, by the names of their weights in the model's files.
        self._layers = {
            stored_name: layer
            for layer in lora.adapted_layers(self.shapes)
            for stored_name, _ in self._as_stored([(f"{layer}.weight", self._model.get_submodule(layer).weight)])
        }
        self._served: dict[str, str] = {}  # a part of `_layers`
        self._factors: dict[str, Tensor] = {}  # of the refit that is under way

    @property
    def merges(self) -> bool:
        """Whether any of vLLM's weights has factors merged in, so that every refit must bring the base again."""
        return len(self._served) < len(self._layers)

    @property
    def request(self) -> LoRARequest | None:
        """What a request passes to be sampled under the adapter."""
        return LoRARequest(**_IDENTITY) if self._served else None

    def vllm_arguments(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The arguments that make vLLM build LoRA layers, if it can serve any."""
        ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= self._config.dim]
        targets = sorted({_ending(name.removesuffix(".weight")) for name in self._layers}.intersection(SERVED_LAYERS))
        has_kernels = device.type == "cpu" or dtype != torch.float32  # in float32, merging loses nothing anyway
        if not (self._family in SERVED_FAMILIES and ranks and targets and has_kernels):
            return {}
        logging.getLogger("vllm.lora.worker_manager").addFilter(lambda record: "from tensors" not in str(record.msg))
        return {"enable_lora": True, "max_lora_rank": min(ranks), "lora_target_modules": targets}

    def find_served_layers(self, llm: LLM) -> None:
        """Ask the started engine, which would silently ignore the factors of a layer that it has not wrapped."""
        (model,) = llm.apply_model(lambda model: model)
        if (manager := getattr(model, "lora_manager", None)) is None:
            return
        wrapped = {part for name in manager.modules for part in manager.packed_modules.get(name, [name])}
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        for stored_name, layer in self._layers.items():
            name, _ = parse_fine_tuned_lora_name(_factor_name(stored_name, "A"), mapper and mapper.get_rename_mapper())
            if name in wrapped:
                self._served[stored_name] = layer

    def take(self, bucket: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Keep a bucket's factors, and yield its base weights as vLLM is to load them."""
        for name, tensor in bucket.items():
            if name in self.shapes:
                self._factors[name] = tensor.clone()  # a view would keep its whole bucket, and vLLM scales it in place
            elif name in self._layers and name not in self._served:
                yield name, lora.merge_stochastically(tensor, self._delta(name), name)
            else:
                yield name, tensor

    def finish_refit(self, llm: LLM) -> None:
        """Replace the served adapter in its slot, where CUDA graphs and running requests read it."""
        tensors = {
            _factor_name(stored_name, letter): self._factors[layer + suffix]
            for stored_name, layer in self._served.items()
            for letter, suffix in zip("AB", lora.FACTORS, strict=True)
        }
        self._factors = {}
        if tensors:
            targets = sorted({_ending(layer) for layer in self._served.values()})
            settings = {"r": self._config.dim, "lora_alpha": self._config.alpha, "target_modules": targets}
            request = _TensorLoRARequest(**_IDENTITY, load_inplace=True, _lora_tensors=tensors, _peft_config=settings)
            llm.collective_rpc("add_lora", args=(request,))

    def _delta(self, stored_name: str) -> Tensor:
        """What the adapter adds to a weight, in float32 and laid out as in the model's files."""
        layer = self._layers[stored_name]
        down, up = (self._factors[layer + suffix].float() for suffix in lora.FACTORS)
        delta = self._config.scale * up @ down
        if isinstance(self._model.get_submodule(layer), Conv1D):
            delta = delta.T
        return dict(self._as_stored([(f"{layer}.weight", delta)]))[stored_name]


def _ending(layer: str) -> str:
    return layer.rpartition(".")[2]


def _factor_name(stored_name: str, letter: str) -> str:
    """A factor's name in an adapter's file, from that of its layer's weight."""
    return f"{stored_name.removesuffix('.weight')}.lora_{letter}.weight"
