"""Recognising an exception that means a failed allocation.

torch 2.11 to 2.14 have an exception type only for the CUDA caching allocator. The CPU allocator, C++'s `new`, `mmap`,
NCCL and the CUDA runtime all fail with a plain RuntimeError, so the message is all there is to go by. Matching the
message also works for a worker's exception in a process that has not imported torch.
"""

import re

from nemo_rl.errors import OutOfMemory, UserError

_MESSAGES = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the exception says that host or GPU memory could not be allocated."""
    if isinstance(error, UserError):  # any of our messages may mention memory in its advice
        return isinstance(error, OutOfMemory)
    return isinstance(error, MemoryError) or bool(_MESSAGES.search(str(error)))
