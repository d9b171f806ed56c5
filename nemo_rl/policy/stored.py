"""The keys of a checkpoint's tensors, which both workers write alike, and reading them."""

import os
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_rl.base import checksums
from nemo_rl.errors import UserError, first_line

MODEL, OPTIMIZER, OPTIMIZER_GROUP = "model/", "optimizer/", "optimizer_group/"


def stored_tensors(folder: str) -> dict[str, Any]:
    return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata


def own_checksums(folder: str) -> dict[str, str]:
    """Checksum the files that this rank wrote. A file of tensors is named after its rank; rank 0 writes the rest."""
    writers = {name: re.match(r"__(\d+)_", name) for name in os.listdir(folder)}
    own = [name for name, writer in writers.items() if int(writer[1] if writer else 0) == dist.get_rank()]
    return checksums.of_files(Path(folder), own)


def read_into(entries: dict[str, Any], folder: str, alone: bool = False) -> None:
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    with warnings.catch_warnings(action="ignore"):  # that a lone process is not distributed
        dcp.load(entries, checkpoint_id=folder, planner=planner, no_dist=alone)


@contextmanager
def as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # every rank raises it, with the failures of all
        cause = next(iter(error.failures.values()))[0]
        raise UserError(f"{what} ({first_line(cause)}).") from None
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{what} ({first_line(error)}).") from error
