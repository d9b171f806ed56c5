"""Tensor and sequence parallelism, applied to a plain transformers model from outside.

Parameters are DTensors, which FSDP, the optimizer and checkpoints understand. A forward runs on their local
parts, so the model's code, adapters and FP8 layers see ordinary tensors. Attention and a gated MLP are *blocks*:
each rank computes some of their heads or units, and the results are added. All else is repeated on every rank
or, under sequence parallelism, done by each for its slice of the tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from nemo_rl.errors import UserError
from nemo_rl.nn import collectives
from nemo_rl.nn.collectives import RankGroup

# For each block, the layers that are split by output and the one that is split by input.
_BLOCKS = {"self_attn": (("q_proj", "k_proj", "v_proj"), "o_proj"), "mlp": (("gate_proj", "up_proj"), "down_proj")}


@dataclass(frozen=True)
class _Slot:
    module: nn.Module
    name: str
    partial: bool = False  # whether it is replicated, yet each rank finds only a part of its gradient
    share: float = 1.0  # a bias before a sum is added in equal shares


def check_splittable(layers: Sequence[nn.Module]) -> None:
    if not layers or not all(_block(layer, "self_attn") for layer in layers):
        raise UserError(
            "Tensor parallelism needs layers whose self_attn has q_proj, k_proj, v_proj and o_proj, and this "
            "model's differ. Set policy.dtensor_cfg.tensor_parallel_size=1."
        )


class TensorParallel:
    def __init__(self, model: Any, layers: Sequence[nn.Module], mesh: DeviceMesh, sequence: bool) -> None:
        """Split `model`'s parameters over the mesh, and wrap its forwards in collectives, in place."""
        check_splittable(layers)
        self.group: RankGroup = mesh.get_group()
        self._mesh, self._sequence = mesh, sequence
        self._made: dict[nn.Parameter, nn.Parameter] = {}
        for layer in layers:
            slots = self._distribute_layer(layer)
            layer.forward = partial(self._run_layer, layer.forward, slots, layer is layers[0], layer is layers[-1])

        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        # DTensor and FSDP disagree on where the shards of an uneven split lie, so such a vocabulary stays whole.
        rows, uneven = divmod(embedding.num_embeddings, mesh.size())
        self.vocabulary_group = None if uneven else self.group
        inner = {module for layer in layers for module in layer.modules()}
        self._outer = [
            self._distribute(module, name, 0 if module in (embedding, head) and not uneven else None)
            for module in model.modules()
            if module not in inner
            for name, _ in list(module.named_parameters(recurse=False))
        ]
        if not uneven:
            first = rows * mesh.get_local_rank()
            if embedding.padding_idx is not None:
                own = 0 <= embedding.padding_idx - first < rows
                embedding.padding_idx = embedding.padding_idx - first if own else None
            embedding.forward = partial(self._embed, embedding.forward, first, rows)

    def outer_parameters(self) -> Any:
        """A context in which the parameters outside the layers are local."""
        return self._local(self._outer)

    def own_tokens(self, by_token: Tensor) -> Tensor:
        """Of [rows, width, ...], the part that this rank computes outside the blocks."""
        return by_token.chunk(self._mesh.size(), 1)[self._mesh.get_local_rank()] if self._sequence else by_token

    @property
    def repeats_tokens(self) -> bool:
        """Whether an earlier rank has the same part."""
        return not self._sequence and self._mesh.get_local_rank() > 0

    def _distribute_layer(self, layer: nn.Module) -> list[_Slot]:
        blocks = {name: block for name in _BLOCKS if (block := _block(layer, name))}
        for block in blocks.values():
            block.forward = partial(self._run_block, block.forward)
        slots = []
        for path, _ in list(layer.named_parameters()):
            (top, *inside), (owner, _, name) = path.split("."), path.rpartition(".")
            by_output, by_input = _BLOCKS[top] if top in blocks else ((), None)
            dim, share = None, 1.0
            if inside == ["sinks"] or (inside and inside[0] in by_output and "lora_A" not in inside):
                dim = 0
            elif inside and inside[0] == by_input and "lora_B" not in inside:
                dim, share = (1, 1.0) if name == "weight" else (None, 1 / self._mesh.size())
            is_partial = dim is None and (top in blocks or self._sequence)
            slots.append(self._distribute(layer.get_submodule(owner), name, dim, is_partial, share))
        return slots

    def _distribute(
        self, module: nn.Module, name: str, dim: int | None, is_partial: bool = False, share: float = 1.0
    ) -> _Slot:
        parameter = module.get_parameter(name)
        if parameter not in self._made:  # ties are kept
            placement = Replicate() if dim is None else Shard(dim)
            tensor = distribute_tensor(parameter.data, self._mesh, [placement], src_data_rank=None)
            self._made[parameter] = nn.Parameter(tensor, parameter.requires_grad)
        setattr(module, name, self._made[parameter])
        return _Slot(module, name, is_partial, share)

    @contextmanager
    def _local(self, slots: Sequence[_Slot]) -> Iterator[None]:
        tables: list[Any] = [slot.module._parameters for slot in slots]
        stored = [table[slot.name] for slot, table in zip(slots, tables, strict=True)]
        for slot, table, parameter in zip(slots, tables, stored, strict=True):
            local = collectives.copy_to_group(parameter.to_local(), self.group if slot.partial else None)
            table[slot.name] = local if slot.share == 1 else local * slot.share
        try:
            yield
        finally:
            for slot, table, parameter in zip(slots, tables, stored, strict=True):
                table[slot.name] = parameter

    def _run_layer(
        self, forward: Callable[..., Any], slots: list[_Slot], first: bool, last: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Outside the layers the tokens stay whole, where transformers builds masks and positions for them.
        before = partial(collectives.scatter_to_group, group=self.group if self._sequence and first else None, dim=1)
        after = partial(collectives.gather_from_group, group=self.group if self._sequence and last else None, dim=1)
        with self._local(slots):
            return _around(forward, before, after, args, kwargs)

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, after = (
            partial(f, group=self.group) for f in (collectives.copy_to_group, collectives.reduce_from_group)
        )
        if self._sequence:
            before, after = (
                partial(f, group=self.group, dim=1) for f in (collectives.all_gather, collectives.reduce_scatter)
            )
        return _around(forward, before, after, args, kwargs)

    def _embed(self, forward: Callable[[Tensor], Tensor], first: int, rows: int, ids: Tensor) -> Tensor:
        own = (ids >= first) & (ids < first + rows)
        return collectives.reduce_from_group(forward((ids - first) * own) * own[..., None], self.group)


def _block(layer: nn.Module, name: str) -> nn.Module | None:
    by_output, by_input = _BLOCKS[name]
    block = getattr(layer, name, None)
    return block if all(hasattr(block, part) for part in (*by_output, by_input)) else None


def _around(
    forward: Callable[..., Any],
    before: Callable[[Tensor], Tensor],
    after: Callable[[Tensor], Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `forward`, applying `before` to the hidden states that go in and `after` to those that come out."""
    if args:
        output = forward(before(args[0]), *args[1:], **kwargs)
    else:
        output = forward(**kwargs | {"hidden_states": before(kwargs["hidden_states"])})
    return (after(output[0]), *output[1:]) if isinstance(output, tuple) else after(output)
