"""The experts that vLLM 0.35 chose for the tokens of a request."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn
from vllm import LLM, RequestOutput
from vllm.distributed.aux_output_connector import worker
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCaptureSource


def prepare_recording() -> dict[str, Any]:
    """Return the arguments that make vLLM record its choices.

    It keeps them on its first rank alone, where it expects the only scheduler. Here every rank has one.
    """
    vars(worker)["get_tp_group"] = lambda: SimpleNamespace(is_first_rank=True)
    return {"enable_return_routed_experts": True, "enable_prefix_caching": True}


class ExpertRecord:
    """vLLM keeps the choices beside its prefix cache, so a prefix that it does not compute again has them too."""

    def __init__(self, llm: LLM) -> None:
        self._outputs = llm.llm_engine.output_processor
        (self._layers,) = llm.apply_model(_layers_with_experts)

    def of(self, output: RequestOutput, fed: int) -> NDArray[np.int16]:
        """[fed, layers with experts, top k], for the first `fed` tokens. Ask before the request is aborted."""
        rows = output.outputs[0].routed_experts
        if not output.finished:  # vLLM hands them over only when it ends a request itself
            (own,) = self._outputs.external_req_ids[output.request_id]
            rows = np.concatenate(self._outputs.request_states[own].routed_experts_chunks)
        if rows is None or len(rows) < fed:
            raise RuntimeError(f"vLLM did not give the experts of all {fed} tokens of a request")
        return rows[:fed, self._layers].astype(np.int16)


def _layers_with_experts(model: nn.Module) -> list[int]:
    return sorted({own.layer_id for own in model.modules() if isinstance(own, MoERunner | RoutedExpertsCaptureSource)})
