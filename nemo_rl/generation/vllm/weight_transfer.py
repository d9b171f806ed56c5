"""How a bucket of weights reaches vLLM 0.35's weight-update API.

vLLM's own transports take a model from one sender, in calls that the trainer makes. Ours are in `weight_sync/`, and
leave each bucket in this process.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class _NoSettings(base.WeightTransferInitInfo):
    pass


@dataclass
class _Tensors(base.WeightTransferUpdateInfo):
    tensors: Mapping[str, Tensor]


class _InProcess(base.WeightTransferEngine[_NoSettings, _Tensors]):
    init_info_cls, update_info_cls = _NoSettings, _Tensors

    def init_transfer_engine(self, init_info: _NoSettings) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """vLLM's version then waits for the whole device, and so for the broadcasts of all later buckets."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Tensors) -> None:
        model: Any = self.model
        model.load_weights(update_info.tensors.items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        torch.accelerator.synchronize()

    def shutdown(self) -> None:
        pass


@cache
def backend_name() -> str:
    WeightTransferEngineFactory.register_engine("in_process", _InProcess)
    return "in_process"
