"""The driver's memory as the number of images grows: `uv run benchmarks/image_memory.py [key=value ...]`.

A fresh process prepares the rows for SFT from an empty cache. It then makes a batch of each step's rows for one epoch,
and pickles it with its images' bytes, as for a worker. Memory is that process's peak, imports included.
"""

import io
import json
import multiprocessing
import pickle
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

COUNTS = (1_000, 10_000)
MODEL = ["policy.model_name=HuggingFaceTB/SmolVLM-256M-Instruct", "policy.processor_kwargs.do_image_splitting=false"]
ROWS_PER_GROUP = 100  # in the Parquet files of the hub's data sets with images
ROW = {"prompt": "What is in the picture?", "completion": "Coloured blots."}
FILES = {"paths": "rows.jsonl", "Parquet": "hub.parquet", "Parquet, one row group": "one_group.parquet"}


def jpeg(seed: int) -> bytes:
    """A JPEG file of 640 by 480 pixels and about 54 KB."""
    import numpy as np
    import PIL.Image

    blots = PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (54, 72, 3), dtype=np.uint8))
    file = io.BytesIO()
    blots.resize((640, 480), PIL.Image.Resampling.BILINEAR).save(file, "JPEG")
    return file.getvalue()


def write_data(folder: Path, count: int) -> int:
    """Write the same rows to each of `FILES`, and return the size of all images in bytes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [jpeg(seed) for seed in range(count)]
    with (folder / FILES["paths"]).open("w") as file:
        for number, image in enumerate(images):
            (folder / f"{number}.jpg").write_bytes(image)
            print(json.dumps(ROW | {"image": f"{number}.jpg"}), file=file)
    table = pa.Table.from_pylist([ROW | {"image": {"bytes": image, "path": "a.jpg"}} for image in images])
    pq.write_table(table, folder / FILES["Parquet"], row_group_size=ROWS_PER_GROUP)
    pq.write_table(table, folder / FILES["Parquet, one row group"])
    return sum(map(len, images))


def measure(overrides: list[str]) -> str:
    """Prepare the rows and go through them, and describe the time and the peak memory."""
    from nemo_rl.algorithms.sft import SFTJob
    from nemo_rl.client.model_info import ModelInfo
    from nemo_rl.config.compose import compose
    from nemo_rl.data.examples import to_batch
    from nemo_rl.run.rows import load_examples

    job = compose(SFTJob, overrides)
    model = ModelInfo.open(job.policy)
    start = time.monotonic()
    rows = load_examples(job, model).train
    preparing = time.monotonic() - start
    for examples in batched(rows, job.rows_per_step):
        pickle.dumps(to_batch(examples))
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    start = time.monotonic()
    load_examples(job, model)
    return (
        f"{mebibytes:,.0f} MiB; prepared in {preparing:.0f} s, and from the cache in {time.monotonic() - start:.1f} s"
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(overrides: list[str]) -> None:
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            size = in_fresh_process(write_data, Path(folder), count)
            for name, file in FILES.items():
                with tempfile.TemporaryDirectory() as cache:
                    job = [*MODEL, f"data.train.data_path={folder}/{file}", f"data.cache_dir={cache}", *overrides]
                    print(
                        f"{count:,} images, {size / 1e6:.0f} MB, {name}: {in_fresh_process(measure, job)}", flush=True
                    )


if __name__ == "__main__":
    main(sys.argv[1:])
