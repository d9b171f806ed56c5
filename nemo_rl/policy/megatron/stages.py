"""Which layers each pipeline stage has. A stage has one *chunk* of layers, or with virtual stages several."""

from itertools import accumulate

from nemo_rl.errors import UserError
from nemo_rl.policy.config import MegatronConfig
from nemo_rl.policy.megatron.mapping import EMBEDDING

_KEY = "policy.megatron_cfg."


def chunk_layers(config: MegatronConfig, layers: int) -> list[range]:
    """The layers of each chunk, in the model's order. Chunk n is on stage n modulo the number of stages.

    What does not divide evenly is spared the last stage first, which has the head, and then the first.
    """
    stages, virtual = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size or 1
    given = {0: config.num_layers_in_first_pipeline_stage, stages - 1: config.num_layers_in_last_pipeline_stage}
    totals = {stage: count for stage, count in given.items() if count}
    free = [stage for stage in (*range(1, stages - 1), *given) if stage not in totals]
    totals |= dict(zip(free, _shares(layers - sum(totals.values()), len(free)), strict=True))
    if sum(totals.values()) != layers or min(totals.values()) < virtual:
        keys = [f"num_layers_in_{end}_pipeline_stage" for end in ("first", "last")]
        keys = ["pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size", *keys]
        settings = ", ".join(f"{_KEY}{key}={value}" for key in keys if (value := getattr(config, key)))
        raise UserError(
            f"The model's {layers} layers cannot be divided with {settings}. The stages must have all of them, and "
            f"each stage{' and virtual stage' * (virtual > 1)} at least one. With the numbers of layers unset, any "
            f"layout works whose stages times virtual stages are at most {layers}."
        )
    shares = [_shares(totals[stage], virtual)[:: -1 if stage == 0 else 1] for stage in range(stages)]
    sizes = [own[number] for number in range(virtual) for own in shares]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def chunk_of(name: str, chunks: list[range]) -> int:
    """The chunk that has a transformers tensor."""
    if name.startswith("model.layers."):
        return next(number for number, layers in enumerate(chunks) if int(name.split(".")[2]) in layers)
    return 0 if name == EMBEDDING else len(chunks) - 1


def _shares(total: int, count: int) -> list[int]:
    """As even as can be, with the larger first."""
    return [(total + count - 1 - number) // count for number in range(count)]
