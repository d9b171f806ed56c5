"""The config of `nemo_rl.connect`, and the checks that models fit a cluster's ranks. A job's config builds on it."""

from collections.abc import Sequence

from nemo_rl.config.validation import RootConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.runtime.config import ClusterConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_NEW_TOKENS = 256


class SamplingPolicyConfig(PolicyConfig):
    """The section of a model that can also sample."""

    generation: GenerationConfig = GenerationConfig()
    """How the model samples. These keys alone decide that: a model's `generation_config.json` contributes only its
    end-of-sequence ids. See docs/reference/generation.md.
    """


class SessionConfig(RootConfig):
    title = "nemo_rl.connect"

    policy: SamplingPolicyConfig = SamplingPolicyConfig(model_name=DEFAULT_MODEL)
    cluster: ClusterConfig = ClusterConfig()


def check_fits_ranks(model: PolicyConfig, ranks_by_node: Sequence[int]) -> None:
    """Refuse parallel sizes that do not divide the ranks of the cluster, or those of one of its nodes."""
    parallelism = model.parallelism
    ranks = sum(ranks_by_node)
    if ranks % parallelism.fewest_ranks:
        sizes = {key: getattr(parallelism, axis) for axis, key in model.parallel_keys.items()}
        settings = " and ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
        raise UserError(
            f"With {settings}, the number of ranks must be a multiple of {parallelism.fewest_ranks}, but is "
            f"{ranks}. Change those, or cluster.num_nodes and cluster.gpus_per_node, or cluster.cpu_workers."
        )
    # Ranks are numbered node by node, and those of a tensor-parallel group are neighbours.
    for ranks_on_node in ranks_by_node:
        if ranks_on_node % parallelism.tensor:
            raise UserError(
                f"{model.parallel_keys['tensor']}={parallelism.tensor} must divide the {ranks_on_node} ranks of a "
                "node, so that each tensor-parallel group stays on one. Change it, or cluster.gpus_per_node or "
                "cluster.cpu_workers."
            )


def check_suits_a_users_loop(model: PolicyConfig) -> None:
    """Refuse the keys that work only in a job, which, unlike a user's loop, declares its batches and step count."""
    if model.train_global_batch_size:
        raise UserError(
            f"{model.section}.train_global_batch_size would be ignored, because your loop chooses its batches. Remove "
            "it, and split a batch with batch.minibatches(size)."
        )
    if model.scheduler.name not in (None, "constant") and not model.scheduler.decay_steps:
        raise UserError(
            f"{model.section}.scheduler.name={model.scheduler.name} needs {model.section}.scheduler.decay_steps, "
            "because only your loop knows how many steps it takes. Set that, or pass lr= to optim_step."
        )
