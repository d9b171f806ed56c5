"""Time decoding with the transformers engine, with random weights. This needs no Ray and no download.

uv run benchmarks/engine.py [--shape NAME] [--prompts 2] [--samples 8] [--prompt-tokens 90] [--new-tokens 128]

A decoding step includes drawing the tokens, and the engine's bookkeeping. No sample stops early. After every few steps
the script times the step's matrix products alone, on the same weights and with the same kernel, and prints the ratio.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from nemo_rl.runtime.config import CPU_SETTINGS

os.environ.update(CPU_SETTINGS | dict(os.environ))  # as in a run. torch reads them when it is imported

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar
from worker import ON_GPU, SHAPES, save_random_model

from nemo_rl.generation.paged.model import DenseModel
from nemo_rl.generation.protocol import STEPS_PER_CALL, Request, Stops
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.kernels.native import library
from nemo_rl.nn.sampling import Sampling


def random_requests(arguments: argparse.Namespace, round_index: int) -> dict[int, Request]:
    generator = np.random.default_rng(round_index)
    requests: dict[int, Request] = {}
    for group in range(arguments.prompts):
        prompt = generator.integers(SHAPES[arguments.shape]["vocab_size"], size=arguments.prompt_tokens, dtype=np.int32)
        seed = round_index * arguments.prompts + group
        for sample in range(arguments.samples):
            requests[len(requests)] = Request(prompt, Sampling(), arguments.new_tokens, seed, sample)
    return requests


class ProductsAlone:
    """The matrix products of one decoding step, with as little as possible between them."""

    def __init__(self, engine: TransformersEngine, rows: int) -> None:
        model = DenseModel(engine.model, {}, 1.0)
        projections = [part for layer in model.layers for part in (layer.qkv, layer.output, layer.gate_up, layer.down)]
        weights = [projection.weight for projection in (*projections, model.head)]
        # Products of one size use the same inputs and outputs, which therefore stay in the cache.
        widths = {width for weight in weights for width in weight.shape}
        self._inputs = {width: weights[0].new_ones(rows, width) for width in widths}
        self._outputs = {width: weights[0].new_empty(rows, width) for width in widths}
        self._calls = [self._prepare(weight, rows) for weight in weights]
        if ON_GPU:
            self.run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.run()
            self._calls = [graph.replay]

    def run(self) -> None:
        for call in self._calls:
            call()

    def _prepare(self, weight: Tensor, rows: int) -> Callable[[], object]:
        width, depth = weight.shape
        if ON_GPU:
            return partial(linear, self._inputs[depth], weight)
        tensors = self._outputs[width], self._inputs[depth], weight, None
        return library.bind("product", *tensors, rows, depth, width, width, 1.0, False)


def seconds_of(action: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_round(
    engine: TransformersEngine, requests: dict[int, Request], products: Callable[[], None]
) -> tuple[float, float]:
    """The mean seconds of a decoding step, and of its products alone. The call with the prefill is left out."""
    engine.generate(requests)
    calls = requests[0].max_new_tokens // STEPS_PER_CALL - 1
    step_seconds = 0.0
    product_seconds = 0.0
    for _ in range(calls):
        step_seconds += seconds_of(partial(engine.generate, {}))
        product_seconds += seconds_of(products, STEPS_PER_CALL)
    return step_seconds / calls / STEPS_PER_CALL, product_seconds / calls / STEPS_PER_CALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8, help="samples of each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=90)
    parser.add_argument("--new-tokens", type=int, default=128, help="tokens of each sample")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one to warm up")
    arguments = parser.parse_args()
    if arguments.new_tokens % STEPS_PER_CALL or arguments.new_tokens <= STEPS_PER_CALL:
        parser.error(f"--new-tokens must be a multiple of {STEPS_PER_CALL}, and at least {2 * STEPS_PER_CALL}")
    disable_progress_bar()

    unused_tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    no_stops = Stops(frozenset(), (), unused_tokenizer)
    rows = arguments.prompts * arguments.samples
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(arguments.shape, folder)
        engines = {
            "paged decoder": TransformersEngine(folder, "auto", no_stops, rows),
            "policy.fused_kernels=false": TransformersEngine(folder, "auto", no_stops, rows, fused_kernels=False),
        }
    products = ProductsAlone(engines["paged decoder"], rows).run

    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for round_index in range(1 + arguments.rounds):
        for name, engine in engines.items():
            rounds[name].append(time_round(engine, random_requests(arguments, round_index), products))
    for name, (_, *timed) in rounds.items():
        step, alone = map(median, zip(*timed, strict=True))
        ratios = [step_seconds / product_seconds for step_seconds, product_seconds in timed]
        print(
            f"{arguments.shape}, {rows} rows, {name}: {rows / step:,.0f} tokens/s; a step takes {1000 * step:.1f} ms, "
            f"which is {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times "
            f"the {1000 * alone:.1f} ms of its products"
        )


if __name__ == "__main__":
    main()
