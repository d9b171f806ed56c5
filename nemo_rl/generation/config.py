"""The config section `policy.generation`: how to sample, with which engine, and on which GPUs."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section

# How a refit's weights reach the engines: through shared memory, or by a broadcast over NCCL or gloo.
type Transport = Literal["ipc", "nccl", "gloo"]

# vLLM's default share of a GPU's memory. It must leave room for the buffers of a refit (a weight update), and for the
# policy's process too if the engines are colocated, which means that they share the policy's GPUs.
COLOCATED_SHARE = 0.75
SEPARATE_SHARE = 0.9


class VllmConfig(Section):
    """`generation.vllm_cfg`. Other arguments of vLLM go in `generation.vllm_kwargs`."""

    tensor_parallel_size: PositiveInt = 1
    """The number of GPUs in one replica of vLLM."""

    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] | None = "auto"
    """The fraction of a GPU's memory that vLLM takes while it is awake. `auto` means 0.75 when it is colocated, and
    otherwise 0.9. Null lets vLLM take all free memory, which needs separate GPUs and `refit_transport=gloo`.
    """

    enforce_eager: bool = False
    """Whether vLLM runs without compilation and CUDA graphs. It then starts sooner, and generates more slowly."""

    refit_transport: Literal["auto", "ipc", "nccl", "gloo"] = "auto"
    """How new weights reach the generator: through shared memory (`ipc`, only when colocated), over `nccl` (only on
    separate GPUs), or through host memory and TCP (`gloo`). `auto` chooses by the generator's placement. See
    docs/reference/generation.md#transports.
    """


class GeneratorResources(Section):
    """`generation.colocated.resources`: the part of the cluster for engines that are not colocated."""

    num_nodes: PositiveInt | None = None
    """The number of the run's nodes on which the generator runs. Null means all of them."""

    gpus_per_node: PositiveInt | None = None
    """The number of GPUs that the generator takes on each of its nodes. Null means half of a node's GPUs if the
    generator is on every node, and otherwise all of them.
    """


class ColocationConfig(Section):
    """`generation.colocated`: whether the engines run on the policy's GPUs."""

    enabled: bool = True
    """Whether the generator shares the policy's GPUs. With false, it takes some of the run's GPUs for itself."""

    resources: GeneratorResources = GeneratorResources()
    """The generator's part of the cluster. These keys need `colocated.enabled=false`."""

    @model_validator(mode="after")
    def _check_resources_are_used(self) -> Self:
        if self.enabled and self.resources != GeneratorResources():
            raise ValueError("resources would be ignored, because the generator shares the policy's; set enabled=false")
        return self


class GenerationConfig(Section):
    """The `generation` section. `backends.py` makes the checks that depend on the model or the machine."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """The engine that samples. `auto` means `vllm` if the run has GPUs and vLLM is installed, and otherwise
    `transformers`.
    """

    max_new_tokens: PositiveInt | None = None
    """The most tokens in a completion, or in one turn of an episode. Null means 16 for single turns on the built-in
    task, and otherwise 256, but no more than `policy.max_total_sequence_length`.
    """

    temperature: PositiveFloat = 1.0
    """The sampling temperature. It is applied before `top_k` and `top_p`."""

    top_p: float = Field(1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this value. It is applied after `top_k`. 1
    keeps every token.
    """

    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens. Null keeps every token."""

    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    """Texts that end a completion. The completion ends with the token that completes one of them. Null means none."""

    stop_token_ids: list[NonNegativeInt] | None = None
    """Token ids that end a completion, in addition to the ids that end a turn in the chat template. Null adds none. See
    docs/reference/chat-templates.md#the-end-of-a-turn.
    """

    batch_size: PositiveInt = 64
    """The number of completions that one replica of the transformers engine generates at once. A group is never split.
    vLLM does not take this key.
    """

    colocated: ColocationConfig = ColocationConfig()
    """Which GPUs the generator runs on. See docs/reference/generation.md#placement."""

    vllm_cfg: VllmConfig = VllmConfig()
    """The settings of vLLM. The transformers engine does not take these keys."""

    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of vLLM's `LLM` class, as in `policy.generation.vllm_kwargs.max_num_seqs=512`."""

    @property
    def memory_share(self) -> float | None:
        """vLLM's `gpu_memory_utilization`, with `auto` resolved. None leaves the choice to vLLM."""
        share = self.vllm_cfg.gpu_memory_utilization
        if share != "auto":
            return share
        return COLOCATED_SHARE if self.colocated.enabled else SEPARATE_SHARE

    def transport(self, on_gpus: bool) -> Transport:
        """The refit transport, with `auto` resolved."""
        if self.vllm_cfg.refit_transport != "auto":
            return self.vllm_cfg.refit_transport
        if self.colocated.enabled:
            return "ipc"
        return "nccl" if on_gpus else "gloo"

    def ignored_by(self, backend: str) -> list[str]:
        """The keys that are set, and that this backend does not read."""
        given = self.model_dump(exclude_defaults=True)
        if backend == "vllm":
            return [key for key in given if key == "batch_size"]
        return [f"{section}.{key}" for section in ("vllm_cfg", "vllm_kwargs") for key in given.get(section, {})]

    @model_validator(mode="after")
    def _check_backend_reads_keys(self) -> Self:
        ignored = [] if self.backend == "auto" else self.ignored_by(self.backend)
        if ignored:
            raise ValueError(f"{ignored[0]} would be ignored, because backend is {self.backend}; remove it")
        return self

    @model_validator(mode="after")
    def _check_vllm_suits_placement(self) -> Self:
        transport = self.vllm_cfg.refit_transport
        colocated = self.colocated.enabled
        if colocated and self.memory_share is None:
            raise ValueError(
                "vllm_cfg.gpu_memory_utilization=null needs colocated.enabled=false, because vLLM would take all "
                "of the GPU before the policy starts"
            )
        if transport == ("nccl" if colocated else "ipc"):
            raise ValueError(
                f"vllm_cfg.refit_transport={transport} needs colocated.enabled={str(not colocated).lower()}"
            )
        return self
