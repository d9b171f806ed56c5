"""The patches and private names of vLLM 0.35 that `generation/vllm/` needs. Importing this file imports vLLM.

All of vLLM runs in the engine's process, so its scheduler and its model can be reached directly.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm import LLM, RequestOutput
from vllm.distributed.aux_output_connector import worker as aux_output_worker
from vllm.distributed.weight_transfer import base as weight_transfer
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCaptureSource
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

# For each logger, a part of the text of the records to drop. Only the text tells them from useful records.
MISLEADING_LOGS = {
    # With no tokenizer, vLLM fails to warm up a chat template and a processor that we never use, and says so.
    "vllm.renderers.base": "warmup failed",
    # vLLM warns that loading an adapter from tensors, as `replace_lora` does, is private.
    "vllm.lora.worker_manager": "from tensors",
}


def hide_misleading_logs() -> None:
    for name in MISLEADING_LOGS:
        logging.getLogger(name).addFilter(_is_useful)


def _is_useful(record: logging.LogRecord) -> bool:
    return MISLEADING_LOGS[record.name] not in str(record.msg)


def has_scheduled_steps(llm: LLM) -> bool:
    """Whether async scheduling has run a step whose outputs are still unread. vLLM has no public way to ask."""
    client: Any = llm.llm_engine.engine_core
    return bool(client.engine_core.batch_queue)


@cache
def register_in_process_transfer() -> str:
    """Register a weight-transfer backend that takes tensors from this process, and return its name.

    vLLM's backends take a model from one sender, in calls that the trainer makes. Our transports, in
    `generation/weight_sync/`, have already brought each bucket (a batch of weight tensors) into this process.
    """
    WeightTransferEngineFactory.register_engine("in_process", _InProcessTransfer)
    return "in_process"


@dataclass
class _NoSettings(weight_transfer.WeightTransferInitInfo):
    pass


@dataclass
class _Bucket(weight_transfer.WeightTransferUpdateInfo):
    tensors: Mapping[str, Tensor]


class _InProcessTransfer(weight_transfer.WeightTransferEngine[_NoSettings, _Bucket]):
    init_info_cls = _NoSettings
    update_info_cls = _Bucket

    def init_transfer_engine(self, init_info: _NoSettings) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class also synchronises the device, which would wait for the broadcasts of all later buckets.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Bucket) -> None:
        model: Any = self.model
        model.load_weights(update_info.tensors.items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        torch.accelerator.synchronize()

    def shutdown(self) -> None:
        pass


def record_experts_on_every_rank() -> None:
    """Make every tensor-parallel rank keep the routed experts.

    vLLM keeps them only on its first rank, where it expects the only scheduler. Here every rank has a scheduler.
    """
    assert hasattr(aux_output_worker, "get_tp_group")
    vars(aux_output_worker)["get_tp_group"] = lambda: SimpleNamespace(is_first_rank=True)


def moe_layer_ids(model: nn.Module) -> list[int]:
    """The layers of vLLM's model that have experts. Its record of routed experts includes the dense layers too."""
    kinds = (MoERunner, RoutedExpertsCaptureSource)
    return sorted({module.layer_id for module in model.modules() if isinstance(module, kinds)})


def routed_experts(llm: LLM, output: RequestOutput) -> NDArray[Any] | None:
    """The experts of a request's tokens so far, as [tokens, layers, top k]. Call this before aborting the request.

    vLLM returns the experts only when it ends a request itself, and so not when we end a request at a stop string.
    """
    if output.finished:
        return output.outputs[0].routed_experts
    processor = llm.llm_engine.output_processor
    (internal_id,) = processor.external_req_ids[output.request_id]
    return np.concatenate(processor.request_states[internal_id].routed_experts_chunks)


def servable_lora_factors(llm: LLM, factor_names: Iterable[str]) -> set[str]:
    """Select the LoRA factors, named as in an adapter's file, whose layers vLLM has wrapped for LoRA.

    vLLM silently ignores any other factor.
    """
    (model,) = llm.apply_model(lambda model: model)
    manager = getattr(model, "lora_manager", None)
    if manager is None:
        return set()
    wrapped_layers = set()
    for name in manager.modules:
        wrapped_layers.update(manager.packed_modules.get(name, [name]))
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    renamer = mapper and mapper.get_rename_mapper()
    return {name for name in factor_names if parse_fine_tuned_lora_name(name, renamer)[0] in wrapped_layers}


def replace_lora(llm: LLM, request: LoRARequest, factors: dict[str, Tensor], peft_config: dict[str, Any]) -> None:
    """Overwrite the adapter of `request` in its slot. vLLM's public requests load an adapter only from files."""
    from_tensors = _TensorLoRARequest(
        lora_name=request.lora_name,
        lora_int_id=request.lora_int_id,
        lora_path=request.lora_path,
        load_inplace=True,
        _lora_tensors=factors,
        _peft_config=peft_config,
    )
    llm.collective_rpc("add_lora", args=(from_tensors,))
