"""Both ends of the ways in which a bucket of weights reaches vLLM 0.35's weight-update API.

vLLM's own trainer-side classes send a whole model in one call, and call the replicas from the trainer. Here the
driver moves one bucket at a time, so these functions make just the messages.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import base, nccl_common
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.utils.nccl import unpinned_nccl_env

from nemo_rl.base import ports
from nemo_rl.errors import UserError
from nemo_rl.generation.config import Transport

PACK_BYTES = 128 * 2**20  # of one broadcast; both ends must agree


class _Listing(TypedDict):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


def _listing(bucket: Mapping[str, Tensor]) -> _Listing:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


@dataclass
class _NoSettings(base.WeightTransferInitInfo):
    pass


@dataclass
class _Tensors(base.WeightTransferUpdateInfo):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]
    tensors: list[Tensor]


class _InProcess(base.WeightTransferEngine[_NoSettings, _Tensors]):
    """Takes tensors that the object store has mapped into this process."""

    init_info_cls, update_info_cls = _NoSettings, _Tensors

    def init_transfer_engine(self, init_info: _NoSettings) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _Tensors) -> None:
        model: Any = self.model
        model.load_weights(zip(update_info.names, update_info.tensors, strict=True))

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


@cache
def backend_name(transport: Transport) -> str:
    if transport == "object_store":
        WeightTransferEngineFactory.register_engine(transport, _InProcess)
    return transport


def in_process(bucket: Mapping[str, Tensor]) -> dict[str, Any]:
    return vars(_Tensors(**_listing(bucket), tensors=list(bucket.values())))


def ipc_handles(bucket: Mapping[str, Tensor]) -> dict[str, Any]:
    """For the vLLM rank on this GPU. The bucket must live until that rank has loaded it."""
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    handles = [{gpu: reduce_tensor(tensor)[1]} for tensor in bucket.values()]
    torch.cuda.synchronize()  # the reader is outside the order of this process's stream
    return vars(IPCWeightTransferUpdateInfo(**_listing(bucket), ipc_handles=handles))


@dataclass
class Rendezvous:
    """Where the policy's rank 0 and all of vLLM's ranks form an NCCL group."""

    master_address: str
    master_port: int
    world_size: int

    def for_replica(self, first_rank: int) -> dict[str, Any]:
        return nccl_common.worker_init_payload(
            nccl_common.NCCLWeightTransferInitInfo(
                master_address=self.master_address,
                master_port=self.master_port,
                world_size=self.world_size,
                rank_offset=first_rank,
                packed=True,
                packed_buffer_size_bytes=PACK_BYTES,
            )
        )

    def join_as_sender(self) -> PyNcclCommunicator:
        """As vLLM's `trainer_init`, which cannot be given a port that is already held."""
        port, device = self.master_port, torch.cuda.current_device()
        group = StatelessProcessGroup.create(
            self.master_address, port, 0, self.world_size, listen_socket=ports.take(port)
        )
        # vLLM moves a thread to a new stream the first time that it looks, unless it has seen one being set.
        torch.cuda.set_stream(torch.cuda.current_stream())
        with unpinned_nccl_env():
            communicator = PyNcclCommunicator(group, device=device)
        if communicator.disabled:  # it would send nothing, and say nothing
            raise UserError("vLLM cannot use NCCL here. Set policy.generation.vllm_cfg.refit_transport=object_store.")
        return communicator


def announcement(bucket: Mapping[str, Tensor]) -> dict[str, Any]:
    """Makes vLLM's ranks wait for `broadcast` of this bucket."""
    return vars(NCCLWeightTransferUpdateInfo(**_listing(bucket)))


def broadcast(group: PyNcclCommunicator, bucket: Mapping[str, Tensor]) -> None:
    """Send the tensors end to end, in a few broadcasts, and wait for those."""
    packed_nccl_broadcast_producer(iter(bucket.items()), group, 0, itemgetter(1), PACK_BYTES)
