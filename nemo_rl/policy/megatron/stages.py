"""Dividing a model's layers among the pipeline stages.

A *chunk* is a run of consecutive layers. A stage holds one chunk, or with virtual stages several. Chunk n is on stage
n modulo the number of stages.
"""

from itertools import accumulate

from nemo_rl.errors import UserError
from nemo_rl.policy.config import MegatronConfig
from nemo_rl.policy.megatron.names import TensorNames

_STAGE_FIELDS = (
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
)


def chunk_layers(config: MegatronConfig, num_layers: int, section: str = "policy") -> list[range]:
    """The layers of each chunk, in the model's order. Raises UserError if the config does not fit the model.

    If the layers do not divide evenly, the last stage is the first to get fewer, since it also has the head. The
    first stage, which has the embedding, is next.
    """
    num_stages = config.pipeline_model_parallel_size
    chunks_per_stage = config.virtual_pipeline_model_parallel_size or 1
    end_stages = {
        0: config.num_layers_in_first_pipeline_stage,
        num_stages - 1: config.num_layers_in_last_pipeline_stage,
    }
    layers_by_stage = {stage: count for stage, count in end_stages.items() if count}
    unsized_stages = [stage for stage in (*range(1, num_stages - 1), *end_stages) if stage not in layers_by_stage]
    shares = _even_shares(num_layers - sum(layers_by_stage.values()), len(unsized_stages))
    layers_by_stage.update(zip(unsized_stages, shares, strict=True))
    if sum(layers_by_stage.values()) != num_layers or min(layers_by_stage.values()) < chunks_per_stage:
        raise _cannot_divide(config, num_layers, section)

    sizes_by_stage = [_even_shares(layers_by_stage[stage], chunks_per_stage) for stage in range(num_stages)]
    sizes_by_stage[0].reverse()  # so that the chunk with the embedding is among the smaller
    sizes = [stage_sizes[index] for index in range(chunks_per_stage) for stage_sizes in sizes_by_stage]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def chunk_of(name: str, chunks: list[range], names: TensorNames) -> int:
    """The index of the chunk that holds the transformers tensor with this name."""
    layer = names.layer_of(name)
    if layer is not None:
        return next(index for index, layers in enumerate(chunks) if layer in layers)
    return 0 if name == names.embedding else len(chunks) - 1


def _even_shares(total: int, count: int) -> list[int]:
    """Divide `total` into `count` integers that differ by at most 1, with the larger first."""
    return [(total + count - 1 - index) // count for index in range(count)]


def _cannot_divide(config: MegatronConfig, num_layers: int, section: str) -> UserError:
    given = [field for field in _STAGE_FIELDS if getattr(config, field)]
    settings = ", ".join(f"{section}.megatron_cfg.{field}={getattr(config, field)}" for field in given)
    has_virtual_stages = (config.virtual_pipeline_model_parallel_size or 1) > 1
    unit = "stage and virtual stage" if has_virtual_stages else "stage"
    return UserError(
        f"The model's {num_layers} layers cannot be divided with {settings}. The stages must have all of them, and "
        f"each {unit} at least one. With the numbers of layers unset, any layout works whose stages times virtual "
        f"stages are at most {num_layers}."
    )
