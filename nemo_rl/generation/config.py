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
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] | None = "auto"
    enforce_eager: bool = False
    refit_transport: Literal["auto", "ipc", "nccl", "gloo"] = "auto"


class GeneratorResources(Section):
    """`generation.colocated.resources`: the part of the cluster for engines that are not colocated."""

    num_nodes: PositiveInt | None = None
    gpus_per_node: PositiveInt | None = None


class ColocationConfig(Section):
    """`generation.colocated`: whether the engines run on the policy's GPUs."""

    enabled: bool = True
    resources: GeneratorResources = GeneratorResources()

    @model_validator(mode="after")
    def _check_resources_are_used(self) -> Self:
        if self.enabled and self.resources != GeneratorResources():
            raise ValueError("resources would be ignored, because the generator shares the policy's; set enabled=false")
        return self


class GenerationConfig(Section):
    """The `generation` section. `backends.py` makes the checks that depend on the model or the machine."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    max_new_tokens: PositiveInt | None = None
    temperature: PositiveFloat = 1.0
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    stop_token_ids: list[NonNegativeInt] | None = None
    batch_size: PositiveInt = 64
    colocated: ColocationConfig = ColocationConfig()
    vllm_cfg: VllmConfig = VllmConfig()
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)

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
