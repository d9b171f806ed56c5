"""One rank of a vLLM replica."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm import LLM, CompletionOutput, RequestOutput, SamplingParams, TokensPrompt
from vllm.config import WeightTransferConfig
from vllm.sampling_params import RequestOutputKind

from nemo_rl.errors import UserError, first_line
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import STEPS_PER_CALL, Completion, InFlight, Request
from nemo_rl.generation.refit_check import RefitCheck
from nemo_rl.generation.stops import PartialCompletion, Stops
from nemo_rl.generation.vllm import weight_transfer
from nemo_rl.generation.vllm.adapter import VllmAdapter
from nemo_rl.generation.vllm.routing import ExpertRecord, prepare_recording
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.device import compute_dtype, local_device
from nemo_rl.nn.process_group import join_process_group
from nemo_rl.nn.towers import has_towers
from nemo_rl.nn.weight_source import WeightSource


class VllmEngine:
    """Implements `Engine`.

    All of vLLM runs in this process. With tensor parallelism each rank has an engine of its own; given the same
    calls they schedule alike, so each can take weights straight from the transport, and none has a child process.
    """

    keeps_tensors = True  # until it has all of a layer's

    def __init__(
        self,
        model_name: str,
        precision: str,
        config: GenerationConfig,
        stops: Stops,
        max_length: int,
        with_experts: bool = False,
        in_flight: InFlight = None,
        has_policy: bool = False,
        adapter: LoRAConfig | None = None,
        section: str = "policy",
    ) -> None:
        self._section = section
        device, vllm_cfg = local_device(), config.vllm_cfg
        join_process_group(device)  # or vLLM would open a store that listens on every interface
        model = pretrained.load_config(model_name, section)
        self._as_stored = pretrained.as_stored(model)
        self._adapter = VllmAdapter(model, adapter or LoRAConfig())
        base = dict(self._as_stored(pretrained.named_weights(pretrained.meta_model(model)).items()))
        self._refit = RefitCheck(base, self._adapter.shapes)
        self._dtype, self._is_updating = compute_dtype(precision, device), False
        settings = {"language_model_only": has_towers(model), **self._adapter.vllm_arguments(self._dtype, device)}
        settings |= config.vllm_kwargs
        # vLLM would keep quantised weights as they are, and could not take the policy's in their place.
        if is_quantised := pretrained.is_quantised(model_name, section):
            settings["hf_overrides"] = _unquantised
        self._unread = model_name if is_quantised or has_policy else None
        if self._unread:
            settings = {"load_format": "dummy"} | settings
        if with_experts:
            settings |= prepare_recording()
        self._stops, self._asleep, self._in_flight = stops, False, in_flight
        self._running: dict[str, PartialCompletion] = {}
        self._finished: dict[int, Completion] = {}  # and not yet returned
        # With no tokenizer, vLLM 0.35 fails to warm up a chat template that we never use, and prints the traceback.
        logging.getLogger("vllm.renderers.base").addFilter(lambda record: "Chat template warmup" not in str(record.msg))
        try:
            self.llm = LLM(
                model_name,
                dtype="float32" if self._dtype == torch.float32 else "bfloat16",
                tensor_parallel_size=vllm_cfg.tensor_parallel_size,
                gpu_memory_utilization=config.memory_share,
                enforce_eager=vllm_cfg.enforce_eager,
                skip_tokenizer_init=True,
                max_model_len=max_length,
                distributed_executor_backend="external_launcher",
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # after temperature, top-k and top-p
                enable_sleep_mode=config.colocated.enabled and device.type == "cuda",
                weight_transfer_config=WeightTransferConfig(backend=weight_transfer.backend_name()),
                **settings,
            )
        except Exception as error:  # it raises all kinds
            raise UserError(
                f"vLLM did not start ({first_line(error)}). Check {section}.generation.vllm_cfg and .vllm_kwargs, or "
                f"set {section}.generation.backend=transformers."
            ) from error
        self._routing = ExpertRecord(self.llm) if with_experts else None
        self._adapter.find_served_layers(self.llm)

    def generate(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        self._refit.check_whole()
        if self._asleep:
            raise RuntimeError("sleep discarded the weights, so a refit must come first")
        if self._unread:
            self._read_weights(self._unread)
        for number, request in requests.items():
            self._add(str(number), request)
        for _ in range(STEPS_PER_CALL):
            if self._running:
                self._step()
        finished, self._finished = self._finished, {}
        return finished if dist.get_rank() == 0 else {}

    def release(self, seeds: Collection[int]) -> None:
        if ended := [number for number, own in self._running.items() if own.request.seed in seeds]:
            self.llm.llm_engine.abort_request(ended)
            self._running = {number: own for number, own in self._running.items() if own.request.seed not in seeds}

    def sleep(self) -> None:
        """Give up the GPU's memory, weights included, until the next refit."""
        if self._running:  # an error has ended the run, which now saves
            self.llm.llm_engine.abort_request(list(self._running))
            self._running.clear()
        self._end_update()
        if not self._asleep:
            self._finish_scheduled_steps()
            self.llm.sleep(level=2)
        self._asleep = True
        self._refit.forget_base()

    def start_refit(self) -> bool:
        needs_base = self._refit.start(is_generating=bool(self._running) and not self._in_flight)
        self._end_update()
        if self._asleep:
            self.llm.wake_up(["weights"])  # the cache must wait until the policy's weights have made room
        else:
            self._finish_scheduled_steps()
        return needs_base

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            self._refit.add(name, tensor.shape)
        if base := dict(self._adapter.take(weights)):
            if not self._is_updating:
                self.llm.start_weight_update()
                self._is_updating = True
            self.llm.update_weights({"update_info": {"tensors": base}})

    def finish_refit(self, policy_version: int) -> None:
        self._refit.finish(policy_version)
        self._unread = None
        self._end_update()
        self._adapter.finish_refit(self.llm)
        if self._adapter.merges:
            self._refit.forget_base()
        if self._asleep and not self.llm.wake_up(["kv_cache"]):
            raise RuntimeError("vLLM did not wake up")
        self._asleep = False
        if self._running and self._in_flight == "keep":
            # The old blocks stay, under another salt. A request that has drawn nothing yet must not start from them.
            unstarted = [number for number, own in self._running.items() if not own.tokens]
            self.llm.llm_engine.abort_request(unstarted)
            for number in unstarted:
                self._add(number, self._running[number].request)
        elif not self.llm.reset_prefix_cache(bool(self._running)):  # which no way of updating weights does
            raise RuntimeError("vLLM did not reset its prefix cache")

    def _end_update(self) -> None:
        if self._is_updating:
            self.llm.finish_weight_update(str(self._refit.version))
        self._is_updating = False

    def _add(self, number: str, request: Request) -> None:
        self._running[number] = PartialCompletion(request)
        prompt = TokensPrompt(prompt_token_ids=request.prompt.tolist())
        if self._in_flight == "keep":
            prompt["cache_salt"] = f"version {self._refit.version}"
        self.llm.llm_engine.add_request(number, prompt, self._parameters(request), lora_request=self._adapter.request)

    def _step(self) -> None:
        for output in self.llm.llm_engine.step():
            assert isinstance(output, RequestOutput)
            partial = self._running[output.request_id]
            if completion := self._extend(partial, output.outputs[0]):
                if self._routing:
                    fed = len(partial.request.prompt) + len(completion.tokens) - 1
                    completion = replace(completion, experts=self._routing.of(output, fed))
                if not output.finished:
                    self.llm.llm_engine.abort_request([output.request_id])
                del self._running[output.request_id]
                self._finished[int(output.request_id)] = completion

    def _finish_scheduled_steps(self) -> None:
        """On a GPU, vLLM schedules a step ahead, even past the end of the last request.

        That step's tokens are those of the old weights, and must get their version. Its results also refer to the
        prefix cache and the recorded experts, so they must be read before those are reset.
        """
        client: Any = self.llm.llm_engine.engine_core
        self.llm.sleep(level=0, mode="keep")
        while client.engine_core.batch_queue:
            self._step()
        self.llm.wake_up(["scheduling"])

    def _read_weights(self, model_name: str) -> None:
        """Refit from the model's files, where no policy has sent weights."""
        source = WeightSource(model_name, section=self._section)
        stored = self._as_stored((name, source.whole(name)) for name in pretrained.named_weights(source.model))
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stored})
        self._unread = None

    def _parameters(self, request: Request) -> SamplingParams:
        # Stop strings and versions are kept track of here, so they need each token as it comes.
        by_token = self._stops.strings or request.stop_strings or self._in_flight
        return SamplingParams(
            temperature=request.sampling.temperature,
            top_k=request.sampling.top_k or 0,
            top_p=request.sampling.top_p,
            # With n above 1, vLLM would count up from the seed, and so repeat another group's samples.
            seed=int(np.random.default_rng(request.seed).integers(2**63, size=request.index + 1)[-1]),
            max_tokens=request.max_new_tokens,
            logprobs=0,
            ignore_eos=True,
            stop_token_ids=sorted(self._stops.ids),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if by_token else RequestOutputKind.FINAL_ONLY,
        )

    def _extend(self, partial: PartialCompletion, output: CompletionOutput) -> Completion | None:
        for token, logprobs in zip(output.token_ids, output.logprobs or [], strict=True):
            assert logprobs is not None
            if completion := partial.add(
                token, logprobs[token].logprob, self._refit.version, self._stops, self._section
            ):
                return completion
        if output.finish_reason is not None:
            raise RuntimeError(f"vLLM ended a completion early, for this reason: {output.finish_reason}")
        return None


def _unquantised(config: Any) -> Any:
    for own in (config, config.get_text_config()):
        vars(own).pop("quantization_config", None)
    return config
