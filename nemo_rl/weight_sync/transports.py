"""Both ends of each transport. These functions run in the workers, with a dict that their actor keeps.

vLLM is imported only for its own transports, `ipc` and `nccl`.
"""

from typing import Any

import torch

from nemo_rl.generation.config import Transport
from nemo_rl.nn import pretrained
from nemo_rl.policy.protocol import PolicyWorker
from nemo_rl.weight_sync.buckets import buckets, from_raw, to_raw


def begin(worker: PolicyWorker, state: dict[str, Any], stored_as: Any, limit: int) -> None:
    weights: pretrained.WeightStream = worker.weights()
    if stored_as is not None:
        if "as_stored" not in state:
            state["as_stored"] = pretrained.as_stored(stored_as)
        weights = state["as_stored"](weights)
    state["buckets"] = buckets(weights, limit)


def next_bucket(worker: PolicyWorker, state: dict[str, Any], transport: Transport, sends: bool) -> tuple[bool, Any]:
    """Gather the next bucket. Returns whether there was one, and the message that `receive` needs to get it."""
    state.pop("bucket", None)
    if transport == "ipc":
        torch.cuda.ipc_collect()  # frees the last one, which its reader has let go of
    bucket = next(state["buckets"], None)
    if bucket is None or not sends:
        return bucket is not None, None
    if transport == "object_store":
        return True, to_raw(bucket)
    from nemo_rl.generation.vllm.weight_transfer import announcement, ipc_handles

    # A copy, because a tensor may be a view, or the policy's own memory, which is about to be offloaded.
    state["bucket"] = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in bucket.items()}
    return True, (ipc_handles if transport == "ipc" else announcement)(state["bucket"])


def receive(engine: Any, state: dict[str, Any], transport: Transport, message: Any) -> None:
    if transport == "object_store":
        engine.load_weights(from_raw(message))
    else:
        engine.receive(message)


def join_as_sender(worker: PolicyWorker, state: dict[str, Any], rendezvous: tuple[str, int, int]) -> None:
    from nemo_rl.generation.vllm.weight_transfer import Rendezvous

    state["nccl"] = Rendezvous(*rendezvous).join_as_sender()


def join_as_receiver(engine: Any, state: dict[str, Any], rendezvous: tuple[str, int, int], first_rank: int) -> None:
    from nemo_rl.generation.vllm.weight_transfer import Rendezvous

    engine.join_broadcast(Rendezvous(*rendezvous), first_rank)


def broadcast(worker: PolicyWorker, state: dict[str, Any]) -> None:
    from nemo_rl.generation.vllm import weight_transfer

    weight_transfer.broadcast(state["nccl"], state["bucket"])
