"""Simulate a refit of Qwen3-235B-A22B from a cluster's bandwidths: `uv run benchmarks/refit_simulation.py`.

Nothing is timed, and every rate below is an assumption. The buckets are those that a run would send. A transport is
modelled as a pipeline of stations, such as gather, network and load. A station handles one bucket at a time, and only
so many buckets are in the pipeline at once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig

from nemo_rl.generation.weight_sync.broadcast import MAX_LANES
from nemo_rl.generation.weight_sync.buckets import BUCKET_BYTES
from nemo_rl.generation.weight_sync.ipc import SLOTS
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import buckets

MODEL = {
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 1536,
    "vocab_size": 151_936,
}
COLOCATED_GPUS = 1024
GENERATOR_GPUS = 512

# Rates are in bytes a second.
CARD_RATE = 40e9  # 80% of the 400 Gb/s of one GPU's network card
NODE_RATE = 240e9  # of a collective in which all 8 GPUs of each node take part, so over all its cards and NVLink
COPY_RATE = 1.2e12  # within a GPU
HOP_SECONDS = 5e-6  # the latency for each rank of a ring
TENSOR_SECONDS = 120e-6  # of vLLM's Python for each tensor. With tiny tensors on a CPU it takes about 100e-6


class Station(NamedTuple):
    seconds: Callable[[int, int], float]  # for a bucket of so many bytes and so many tensors
    copies: int = 1  # buckets take the copies of a station round-robin


def gather_seconds(size: int, tensors: int) -> float:
    """A stage's ranks gather the bucket, and then copy it three times: to assemble, to convert and to pack it."""
    return size / NODE_RATE + 3 * size / COPY_RATE


def pack_seconds(size: int, tensors: int) -> float:
    return size / COPY_RATE


def load_seconds(size: int, tensors: int) -> float:
    return 2 * size / COPY_RATE + tensors * TENSOR_SECONDS


def lane_seconds(size: int, tensors: int) -> float:
    """A broadcast in one of several lanes. Together they may fill a node's links, but not exceed them."""
    return size / min(CARD_RATE, NODE_RATE / MAX_LANES) + GENERATOR_GPUS * HOP_SECONDS


def single_sender_seconds(size: int, tensors: int) -> float:
    return size / CARD_RATE + GENERATOR_GPUS * HOP_SECONDS


def pipeline_seconds(sent: Sequence[Mapping[str, Tensor]], stations: Sequence[Station], in_flight: int) -> float:
    """The time at which the last bucket leaves the last station, with at most `in_flight` buckets in the pipeline."""
    free_times = [[0.0] * station.copies for station in stations]
    finish_times: list[float] = []
    for index, bucket in enumerate(sent):
        now = finish_times[-in_flight] if index >= in_flight else 0.0
        size = sum(tensor.nbytes for tensor in bucket.values())
        for station, free_at in zip(stations, free_times, strict=True):
            copy = index % station.copies
            now = max(now, free_at[copy]) + station.seconds(size, len(bucket))
            free_at[copy] = now
        finish_times.append(now)
    return finish_times[-1]


def main() -> None:
    config = AutoConfig.for_model("qwen3_moe", **MODEL)
    weights = pretrained.named_weights(pretrained.meta_model(config).to(torch.bfloat16))
    sent = list(buckets(pretrained.as_stored(config)(weights.items()), BUCKET_BYTES["cuda"]))
    total_bytes = sum(tensor.nbytes for tensor in weights.values())
    tensors = sum(len(bucket) for bucket in sent)
    print(f"{total_bytes / 1e9:.0f} GB in {tensors:,} tensors and {len(sent):,} buckets.")

    # When colocated, a stage's ranks serve engines too, so their gathers overlap with nothing. The broadcasts between
    # pipeline stages overlap with loading.
    stage_buckets = list(buckets(weights.items(), BUCKET_BYTES["cuda"]))
    stage_broadcasts = total_bytes / NODE_RATE + COLOCATED_GPUS * HOP_SECONDS * len(stage_buckets)
    loads = pipeline_seconds(sent, [Station(pack_seconds), Station(load_seconds)], in_flight=SLOTS)
    over_lanes = [Station(gather_seconds), Station(lane_seconds, copies=MAX_LANES), Station(load_seconds)]
    from_one_sender = [Station(gather_seconds), Station(single_sender_seconds), Station(load_seconds)]
    cases = {
        "Colocated on 1,024 GPUs, by ipc": gather_seconds(total_bytes, tensors) + max(stage_broadcasts, loads),
        "To 512 GPUs of its own, by nccl": pipeline_seconds(sent, over_lanes, in_flight=MAX_LANES + 2),
        "The same with one sender": pipeline_seconds(sent, from_one_sender, in_flight=3),
    }
    for name, seconds in cases.items():
        print(f"{name}: {seconds:.1f} s (simulated)")


if __name__ == "__main__":
    main()
