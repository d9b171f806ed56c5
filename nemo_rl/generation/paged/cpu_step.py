"""A decoding step on a CPU, in float32: a recorded list of calls into `nn/kernels/native`."""

from collections.abc import Callable
from ctypes import c_int64

from torch import Tensor

from nemo_rl.generation.paged.model import DenseModel, Layer, Projection
from nemo_rl.generation.paged.step import StepBuffers
from nemo_rl.generation.paged.store import KVStore
from nemo_rl.nn.kernels.native import library


class CpuRecorder:
    least_rows = 64  # a replay computes only the rows in use, so spare rows cost nothing

    def record(self, model: DenseModel, store: KVStore, buffers: StepBuffers) -> Callable[[int], None]:
        recording = _Recording(model, store, buffers)
        model.run_layers(recording, buffers.hidden)
        return recording.replay


class _Recording:
    """`Operators` that compute nothing at once: each adds its calls to a list, and returns where the result will be."""

    def __init__(self, model: DenseModel, store: KVStore, buffers: StepBuffers) -> None:
        self._model = model
        self._store = store
        self._buffers = buffers
        self._rows = c_int64()  # every call reads it when it is replayed
        self._calls: list[Callable[[], object]] = []
        self._results: dict[tuple[str, int], Tensor] = {}

    def replay(self, rows: int) -> None:
        self._rows.value = rows
        for call in self._calls:
            call()

    def norm(self, states: Tensor, weight: Tensor) -> Tensor:
        result = self._result("norm", len(weight))
        self._add("rms_norm", result, None, states, weight, self._rows, len(weight), self._model.eps)
        return result

    def project(self, states: Tensor, projection: Projection) -> Tensor:
        result = self._result("project", len(projection.weight))
        self._project(result, states, projection, accumulate=False)
        return result

    def add_projection(self, residual: Tensor, states: Tensor, projection: Projection) -> None:
        self._project(residual, states, projection, accumulate=True)

    def attend(self, qkv: Tensor, layer: Layer) -> Tensor:
        model = self._model
        buffers = self._buffers
        cache = self._store.keys[layer.index], self._store.values[layer.index]
        sizes = self._rows, model.heads, model.kv_heads, model.head_dim
        norms = layer.query_norm, layer.key_norm
        self._add(
            "rotate_and_store", qkv, *cache, buffers.new_slots, buffers.cos, buffers.sin, *norms, *sizes, model.eps
        )
        result = self._result("attend", model.heads * model.head_dim)
        self._add("attend", result, qkv, *cache, buffers.key_slots, buffers.key_offsets, *sizes, model.attention_scale)
        return result

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        result = self._result("swiglu", gate.shape[1])
        self._add("swiglu", result, gate, up, self._rows, gate.shape[1], gate.stride(0))
        return result

    def _project(self, result: Tensor, states: Tensor, projection: Projection, accumulate: bool) -> None:
        self._product(result, states, projection.weight, projection.bias, accumulate=accumulate)
        for adapter in projection.adapters:
            low_rank = self._result("adapter", len(adapter.down))
            self._product(low_rank, states, adapter.down)
            self._product(result[:, adapter.outputs], low_rank, adapter.up, scale=adapter.scale, accumulate=True)

    def _product(
        self,
        result: Tensor,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        outputs, inputs = weight.shape
        sizes = self._rows, inputs, outputs, result.stride(0)
        self._add("product", result, states, weight, bias, *sizes, scale, accumulate)

    def _add(self, kernel: str, *arguments: library.Argument) -> None:
        self._calls.append(library.bind(kernel, *arguments))

    def _result(self, operator: str, width: int) -> Tensor:
        """All layers use the same few buffers, which therefore stay in the CPU's cache."""
        if (operator, width) not in self._results:
            hidden = self._buffers.hidden
            self._results[operator, width] = hidden.new_empty(len(hidden), width)
        return self._results[operator, width]
