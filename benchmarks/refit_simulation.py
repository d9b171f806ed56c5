"""A refit of Qwen3-235B-A22B in a model of a cluster's bandwidths: `uv run benchmarks/refit_simulation.py`.

Nothing is timed, and every rate below is an assumption. The buckets are those that a run would send. Each goes through
the stations of its transport in turn; a station takes one at a time, and only so many are under way.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import AutoConfig

from nemo_rl.generation.weight_sync.broadcast import MOST_LANES
from nemo_rl.generation.weight_sync.buckets import BUCKET_BYTES
from nemo_rl.generation.weight_sync.ipc import SLOTS
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import buckets

MODEL = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4}
MODEL |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536, "vocab_size": 151_936}
CARD = 40e9  # bytes a second: 80% of a GPU's own 400 Gb/s
NODE = 240e9  # of a collective in which all 8 GPUs of each node take part, so over all its cards and NVLink
COPY = 1.2e12  # within a GPU
HOP = 5e-6  # seconds for each rank of a ring
TENSOR = 120e-6  # of vLLM's Python for each tensor, which takes about 100e-6 with tiny ones on a CPU

type Station = Callable[[int, int], float]  # the seconds that it takes for a bucket of so many bytes and tensors


def seconds(sent: Sequence[Mapping[str, Tensor]], stations: Sequence[tuple[Station, int]], under_way: int) -> float:
    """With each station comes the number of them, which the buckets take in turn."""
    free, ends = [[0.0] * count for _, count in stations], list[float]()
    for number, bucket in enumerate(sent):
        now, size = ends[-under_way] if number >= under_way else 0.0, sum(own.nbytes for own in bucket.values())
        for (station, count), times in zip(stations, free, strict=True):
            now = times[number % count] = max(now, times[number % count]) + station(size, len(bucket))
        ends.append(now)
    return ends[-1]


def main() -> None:
    config = AutoConfig.for_model("qwen3_moe", **MODEL)
    weights = pretrained.named_weights(pretrained.meta_model(config).to(torch.bfloat16))
    sent = list(buckets(pretrained.as_stored(config)(weights.items()), BUCKET_BYTES["cuda"]))
    total, tensors = sum(own.nbytes for own in weights.values()), sum(map(len, sent))
    print(f"{total / 1e9:.0f} GB in {tensors:,} tensors and {len(sent):,} buckets.")

    def gather(size: int, _: int) -> float:  # among a stage's ranks, which then assemble, convert and pack
        return size / NODE + 3 * size / COPY

    def load(size: int, count: int) -> float:
        return 2 * size / COPY + count * TENSOR

    def lane(size: int, _: int) -> float:  # all lanes together may fill a node's links, but not pass them
        return size / min(CARD, NODE / MOST_LANES) + 512 * HOP

    def alone(size: int, _: int) -> float:
        return size / CARD + 512 * HOP

    # A stage's ranks serve engines too, so their gathers overlap with nothing. A broadcast overlaps with loading.
    broadcasts = total / NODE + 1024 * HOP * len(list(buckets(weights.items(), BUCKET_BYTES["cuda"])))
    loads = seconds(sent, [(lambda size, _: size / COPY, 1), (load, 1)], SLOTS)
    cases = {
        "Colocated on 1,024 GPUs, by ipc": gather(total, tensors) + max(broadcasts, loads),
        "To 512 GPUs of its own, by nccl": seconds(sent, [(gather, 1), (lane, MOST_LANES), (load, 1)], MOST_LANES + 2),
        "The same with one sender": seconds(sent, [(gather, 1), (alone, 1), (load, 1)], 3),
    }
    for name, value in cases.items():
        print(f"{name}: {value:.1f} s (simulated)")


if __name__ == "__main__":
    main()
