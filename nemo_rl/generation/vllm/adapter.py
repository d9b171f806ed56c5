"""The policy's LoRA adapter in vLLM 0.35, for `VllmEngine`.

Where it can, vLLM *serves* a layer's factors beside the base weight, as the trainer does. The factors of any other
layer, and those of stacked experts, are *merged* into the weight as it arrives, with stochastic rounding.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

import torch
from torch import Tensor
from vllm import LLM
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest

from nemo_rl.compat import vllm_internals
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.experts import stacked_matrices, stores_transpose

# The only model families and layers whose factors are served. vLLM's word is not enough: it declares LoRA support for
# families in which it then fails to start (Phi-3) or to reload the base weights (GPT-OSS, Llama 4). Each family here
# has been seen to reproduce the trainer's logprobs with an adapter.
SERVED_FAMILIES = (
    *("llama", "mistral", "mistral3", "mixtral", "granite", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
SERVED_LAYERS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
)


class VllmAdapter:
    """Takes the adapter's factors out of a refit (a weight update from the policy), and serves or merges them.

    With LoRA disabled it has no layers, and passes all weights on unchanged.

    Attributes:
        shapes: The shapes of the adapter's factors, by name.
    """

    def __init__(self, model_config: Any, config: LoRAConfig, section: str = "policy") -> None:
        self._config = config
        self._family = model_config.model_type
        self._meta_model = pretrained.meta_model(model_config)
        self._as_stored = pretrained.as_stored(model_config)
        self.shapes = lora.factor_shapes(self._meta_model, config, section)

        # vLLM takes weights under their *stored names*, as in the model's files. The factors have transformers' names.
        self._layers: dict[str, str] = {}  # transformers' name of each adapted layer, by its weight's stored name
        self._matrices: dict[str, str] = {}  # the same for stacked matrices, of which most files hold each expert apart
        self._stacked = stacked_matrices(self._meta_model)
        for name in lora.adapted_layers(self.shapes):
            weight_name, names = (name, self._matrices) if name in self._stacked else (f"{name}.weight", self._layers)
            for stored_name, _ in self._as_stored([(weight_name, self._meta_model.get_parameter(weight_name))]):
                names[stored_name] = name
        self._served_layers: dict[str, str] = {}  # a subset of `_layers`
        self._factors: dict[str, Tensor] = {}  # the factors that the refit in progress has brought
        # For a stacked matrix that has arrived in part: `up @ down` of the other parts, by their stored names.
        self._awaited_products: dict[str, dict[str, Tensor]] = {}

    @property
    def merges(self) -> bool:
        """Whether any of vLLM's weights has factors merged in, so that every refit must bring the base again."""
        return bool(self._matrices) or len(self._served_layers) < len(self._layers)

    @property
    def request(self) -> LoRARequest | None:
        """What a vLLM request must carry to be sampled under the adapter. None if no layer is served."""
        if not self._served_layers:
            return None
        return LoRARequest(lora_name="policy", lora_int_id=1, lora_path="policy")  # the path is never read

    def vllm_arguments(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The arguments that make vLLM build LoRA layers, if it can serve any."""
        ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= self._config.dim]
        layer_kinds = {_last_component(name.removesuffix(".weight")) for name in self._layers}
        targets = sorted(layer_kinds.intersection(SERVED_LAYERS))
        has_kernels = device.type == "cpu" or dtype != torch.float32  # in float32, merging loses nothing anyway
        if not (self._family in SERVED_FAMILIES and ranks and targets and has_kernels):
            return {}
        return {"enable_lora": True, "max_lora_rank": min(ranks), "lora_target_modules": targets}

    def find_served_layers(self, llm: LLM) -> None:
        """Ask the started engine which layers it serves. The others are merged."""
        factor_names = {stored_name: _factor_name(stored_name, "A") for stored_name in self._layers}
        servable = vllm_internals.servable_lora_factors(llm, factor_names.values())
        self._served_layers = {name: layer for name, layer in self._layers.items() if factor_names[name] in servable}

    def take(self, bucket: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Keep a bucket's factors, and yield its base weights for vLLM to load, merged where necessary."""
        for name, tensor in bucket.items():
            if name in self.shapes:
                # Copy, because a view would keep the whole bucket alive, and vLLM scales factors in place.
                self._factors[name] = tensor.clone()
                self._awaited_products.pop(name.removesuffix(lora.DOWN_SUFFIX), None)  # left by a refit that broke off
            elif name in self._matrices:
                yield name, self._merged_experts(name, tensor)
            elif name in self._layers and name not in self._served_layers:
                yield name, lora.merge_stochastically(tensor, self._delta(name), name)
            else:
                yield name, tensor

    def finish_refit(self, llm: LLM) -> None:
        """Put the new factors into the adapter's slot in vLLM, where CUDA graphs and running requests read them."""
        served_factors = {}
        for stored_name, layer in self._served_layers.items():
            for letter, suffix in zip("AB", lora.FACTORS, strict=True):
                served_factors[_factor_name(stored_name, letter)] = self._factors[layer + suffix]
        self._factors = {}
        self._awaited_products = {}
        request = self.request
        if request is not None:
            targets = sorted({_last_component(layer) for layer in self._served_layers.values()})
            peft_config = {"r": self._config.dim, "lora_alpha": self._config.alpha, "target_modules": targets}
            vllm_internals.replace_lora(llm, request, served_factors, peft_config)

    def _delta(self, stored_name: str) -> Tensor:
        """What the adapter adds to a weight, in float32 and laid out as in the model's files."""
        layer = self._layers[stored_name]
        down, up = (self._factors[layer + suffix] for suffix in lora.FACTORS)
        delta = lora.weight_delta(down, up, self._config.scale, self._meta_model.get_submodule(layer))
        return dict(self._as_stored([(f"{layer}.weight", delta)]))[stored_name]

    def _merged_experts(self, stored_name: str, base: Tensor) -> Tensor:
        """Merge the adapter into a stored part of a stacked matrix: one expert's matrix, or those of all experts."""
        matrix = self._matrices[stored_name]
        if stored_name not in self._awaited_products.get(matrix, {}):
            # Only a whole matrix can be converted to its stored form. It is large, so it keeps the factors' dtype.
            down, up = (self._factors[matrix + suffix] for suffix in lora.FACTORS)
            whole = down.mT @ up.mT if stores_transpose(self._stacked[matrix]) else up @ down
            self._awaited_products[matrix] = dict(self._as_stored([(matrix, whole)]))
        product = self._awaited_products[matrix].pop(stored_name)
        if base.ndim == 2:
            return lora.merge_stochastically(base, self._config.scale * product.float(), stored_name)
        merged = torch.empty_like(base)
        for expert in range(len(base)):  # merging takes several float32 copies
            delta = self._config.scale * product[expert].float()
            merged[expert] = lora.merge_stochastically(base[expert], delta, f"{stored_name} {expert}")
        return merged


def _last_component(layer: str) -> str:
    return layer.rpartition(".")[2]


def _factor_name(stored_name: str, letter: str) -> str:
    """The name of factor A or B in an adapter's file, from the stored name of its layer's weight."""
    return f"{stored_name.removesuffix('.weight')}.lora_{letter}.weight"
