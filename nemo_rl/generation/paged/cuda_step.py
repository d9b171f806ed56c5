"""A decoding step on a GPU: a CUDA graph, which launches all the layers' kernels with one call."""

from collections.abc import Callable
from functools import partial

import torch

from nemo_rl.generation.paged.model import DenseModel
from nemo_rl.generation.paged.step import StepBuffers
from nemo_rl.generation.paged.store import KVStore
from nemo_rl.generation.paged.torch_operators import TorchOperators


class CudaRecorder:
    least_rows = 8  # a replay computes all rows, but up to here reading the weights takes longer than the arithmetic

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    def record(self, model: DenseModel, store: KVStore, buffers: StepBuffers) -> Callable[[int], None]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(model.device))
        with torch.cuda.stream(self._stream):
            # A first run compiles the kernel, and lets cuBLAS allocate. No row is in use, so it changes no key.
            run_layers(model, store, buffers)
        # This waits for the first run, and frees the memory of dropped graphs. The mode is for the local runtime, in
        # which another thread may be training meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            run_layers(model, store, buffers)
        return lambda rows: graph.replay()


def run_layers(model: DenseModel, store: KVStore, buffers: StepBuffers) -> None:
    """The work that a graph holds. It never waits for the GPU, and its shapes depend only on those of the buffers."""
    from nemo_rl.generation.paged import triton_attention  # which imports Triton

    attention = partial(
        triton_attention.attend,
        key_slots=buffers.key_slots,
        key_offsets=buffers.key_offsets,
        scale=model.attention_scale,
    )
    operators = TorchOperators(model, store, buffers.new_slots, buffers.cos, buffers.sin, attention)
    model.run_layers(operators, buffers.hidden)
