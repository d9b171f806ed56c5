"""Time sampling with the transformers engine, with random weights. This needs no Ray and no download.

uv run benchmarks/engine.py [--shape NAME] [--prompts 8] [--samples 8] [--new-tokens 64]

Every round has new prompts of other lengths, as the steps of a real run do. No sample stops early.
"""

import argparse
import tempfile
import time

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar
from worker import SHAPES, save_random_model

from nemo_rl.generation.protocol import Request, Stops
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.sampling import Sampling


def random_requests(arguments: argparse.Namespace, round_index: int) -> dict[int, Request]:
    generator = np.random.default_rng(round_index)
    longest = 128 + arguments.new_tokens * round_index
    requests: dict[int, Request] = {}
    for group in range(arguments.prompts):
        length = longest - group
        prompt = generator.integers(SHAPES[arguments.shape]["vocab_size"], size=length, dtype=np.int32)
        seed = round_index * arguments.prompts + group
        for sample in range(arguments.samples):
            requests[len(requests)] = Request(prompt, Sampling(), arguments.new_tokens, seed, sample)
    return requests


def seconds_to_finish(engine: TransformersEngine, requests: dict[int, Request]) -> float:
    start = time.perf_counter()
    finished = engine.generate(requests)
    while len(finished) < len(requests):
        finished |= engine.generate({})
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8, help="samples of each prompt")
    parser.add_argument("--new-tokens", type=int, default=64, help="tokens of each sample")
    parser.add_argument("--rounds", type=int, default=3, help="the first is also the warm-up")
    arguments = parser.parse_args()
    disable_progress_bar()

    unused_tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    no_stops = Stops(frozenset(), (), unused_tokenizer)
    batch_size = arguments.prompts * arguments.samples
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(arguments.shape, folder)
        engine = TransformersEngine(folder, "auto", no_stops, batch_size)
    for round_index in range(arguments.rounds):
        seconds = seconds_to_finish(engine, random_requests(arguments, round_index))
        print(
            f"{arguments.shape}, round {round_index + 1}: {batch_size * arguments.new_tokens / seconds:,.0f} tokens/s, "
            f"{1000 * seconds / arguments.new_tokens:.1f} ms for each decoding step",
            flush=True,
        )


if __name__ == "__main__":
    main()
