"""One rank of a vLLM replica."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm import LLM, CompletionOutput, RequestOutput, SamplingParams, TokensPrompt
from vllm.config import WeightTransferConfig
from vllm.sampling_params import RequestOutputKind

from nemo_rl.errors import Diverged, UserError, first_line
from nemo_rl.generation.arrivals import Arrivals
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import NOT_FINITE, Completion, Group, Request
from nemo_rl.generation.stops import Stops
from nemo_rl.generation.vllm import transports
from nemo_rl.nn import pretrained
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.process_group import join_process_group
from nemo_rl.nn.sampling import Sampling


@dataclass
class _Sample:
    group: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False


class VllmEngine:
    """Implements `Engine`.

    All of vLLM runs in this process. With tensor parallelism each rank has an engine of its own; given the same
    calls they schedule alike, so each can take weights straight from the transport, and none has a child process.
    """

    def __init__(
        self, model_name: str, precision: str, config: GenerationConfig, stops: Stops, max_length: int
    ) -> None:
        device, own = local_device(), config.vllm_cfg
        join_process_group(device)  # or vLLM would open a store that listens on every interface
        skeleton = pretrained.skeleton(pretrained.load_config(model_name))
        self._arrivals = Arrivals(dict(pretrained.as_stored(skeleton, pretrained.named_weights(skeleton).items())))
        self._stops, self._numbers, self._asleep = stops, count(), False
        # With no tokenizer, vLLM 0.35 fails to warm up a chat template that we never use, and prints the traceback.
        logging.getLogger("vllm.renderers.base").addFilter(lambda record: "Chat template warmup" not in str(record.msg))
        try:
            self.llm = LLM(
                model_name,
                dtype="float32" if compute_dtype(precision, device) == torch.float32 else "bfloat16",
                tensor_parallel_size=own.tensor_parallel_size,
                gpu_memory_utilization=own.gpu_memory_utilization,
                enforce_eager=own.enforce_eager,
                skip_tokenizer_init=True,
                max_model_len=max_length,
                distributed_executor_backend="external_launcher",
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # after temperature, top-k and top-p
                enable_sleep_mode=config.colocated.enabled and device.type == "cuda",
                weight_transfer_config=WeightTransferConfig(backend=transports.backend_name(own.refit_transport)),
                **config.vllm_kwargs,
            )
        except Exception as error:  # it raises all kinds
            raise UserError(
                f"vLLM did not start ({first_line(error)}). Check policy.generation.vllm_cfg and .vllm_kwargs, or "
                "set policy.generation.backend=transformers."
            ) from error

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Group]:
        self._arrivals.check_whole()
        if self._asleep:
            raise RuntimeError("sleep discarded the weights, so a refit must come first")
        engine, version = self.llm.llm_engine, self._arrivals.version
        groups = [[_Sample(index) for _ in range(request.samples)] for index, request in enumerate(requests)]
        running: dict[str, _Sample] = {}
        for request, group in zip(requests, groups, strict=True):
            # With n above 1, vLLM would count up from the seed, and so repeat another request's samples.
            seeds = np.random.default_rng(request.seed).integers(2**63, size=request.samples).tolist()
            for sample, seed in zip(group, seeds, strict=True):
                running[name := str(next(self._numbers))] = sample
                prompt = TokensPrompt(prompt_token_ids=request.prompt)
                engine.add_request(name, prompt, self._parameters(sampling, request.max_new_tokens, seed))

        unfinished = [request.samples for request in requests]
        while running:
            for output in engine.step():
                assert isinstance(output, RequestOutput)
                sample = running[output.request_id]
                self._extend(sample, output.outputs[0])
                if not (output.finished or sample.stopped):
                    continue
                if not output.finished:
                    engine.abort_request([output.request_id])
                del running[output.request_id]
                unfinished[sample.group] -= 1
                if not unfinished[sample.group] and dist.get_rank() == 0:
                    group = groups[sample.group]
                    yield sample.group, [Completion(s.tokens, s.logprobs, not s.stopped, version) for s in group]

    def sleep(self) -> None:
        """Give up the GPU's memory, weights included, until the next refit."""
        if not self._asleep:
            self.llm.sleep(level=2)
        self._asleep = True

    def join_broadcast(self, meeting: transports.Meeting, first_rank: int) -> None:
        """`first_rank` is this replica's among those that meet."""
        self.llm.init_weight_transfer_engine({"init_info": meeting.for_replica(first_rank)})

    def start_refit(self) -> None:
        if self._asleep:
            self.llm.wake_up(["weights"])  # the cache must wait until the policy's weights have made room
        self.llm.start_weight_update()
        self._arrivals.start()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.receive(transports.in_process(weights))

    def receive(self, update: dict[str, Any]) -> None:
        """Take one bucket of a refit, as its transport describes it."""
        for name, shape in zip(update["names"], update["shapes"], strict=True):
            self._arrivals.add(name, shape)
        self.llm.update_weights({"update_info": update})

    def finish_refit(self, policy_version: int) -> None:
        self._arrivals.finish(policy_version)
        self.llm.finish_weight_update(str(policy_version))
        if self._asleep and not self.llm.wake_up(["kv_cache"]):
            raise RuntimeError("vLLM did not wake up")
        self._asleep = False
        # No way of updating weights does this, and the cached keys and values are those of the old ones.
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache")

    def _parameters(self, sampling: Sampling, max_new_tokens: int, seed: int) -> SamplingParams:
        return SamplingParams(
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            seed=seed,
            max_tokens=max_new_tokens,
            logprobs=0,
            ignore_eos=True,
            stop_token_ids=sorted(self._stops.ids),
            detokenize=False,
            # Stop strings are looked for here, so they need each token as it comes.
            output_kind=RequestOutputKind.DELTA if self._stops.strings else RequestOutputKind.FINAL_ONLY,
        )

    def _extend(self, sample: _Sample, output: CompletionOutput) -> None:
        if output.finish_reason not in (None, "stop", "length"):
            raise RuntimeError(f"vLLM ended a completion for this reason: {output.finish_reason}")
        for token, logprobs in zip(output.token_ids, output.logprobs or [], strict=True):
            assert logprobs is not None
            if math.isnan(logprobs[token].logprob):
                raise Diverged(NOT_FINITE)
            sample.tokens.append(token)
            sample.logprobs.append(logprobs[token].logprob)
            if self._stops.end(sample.tokens):
                sample.stopped = True
                return
