"""Giving each gloo process group one worker thread, because torch's default of two corrupts the heap.

In `ProcessGroupGloo::runLoop` of torch 2.11 and 2.14, a group's threads all write the name of their last collective to
one `std::string`, with no lock. The name of DTensor's all-gathers is too long for the string's inline buffer, so it is
on the heap. If two of them end together, both threads can free the same memory. The process later crashes with a
segmentation fault, or with a message such as "malloc(): unaligned tcache chunk detected".

With one thread, a group runs its collectives in the order in which they were issued, as NCCL does.
"""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist


@cache
def use_one_thread_per_group() -> None:
    """Patch the constructor of gloo groups, for the rest of the process. Groups that exist are not changed.

    A patch is needed because `init_process_group` and `new_group` ignore options for gloo, and because other libraries
    make most of the groups.
    """
    group_class: Any = dist.ProcessGroupGloo
    construct = group_class.__init__

    def construct_with_one_thread(
        group: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any
    ) -> None:
        # torch's constructor takes either an object of options, or a timeout and further settings.
        options = args[0] if args else kwargs.get("options")
        if not isinstance(options, group_class._Options):
            options = _default_options(*args, **kwargs)
        options._threads = 1
        construct(group, store, rank, size, options)

    group_class.__init__ = construct_with_one_thread


def _default_options(timeout: timedelta = dist.default_pg_timeout, enable_reconfigure: bool = False) -> Any:
    """The options that torch's constructor would build from these arguments."""
    group_class: Any = dist.ProcessGroupGloo
    options = group_class._Options()
    options._timeout = timeout
    if enable_reconfigure:  # torch 2.11 has no such option
        options.enable_reconfigure = True
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    devices = [group_class.create_device(interface=name) for name in interfaces if name]
    options._devices = devices or [group_class.create_default_device()]
    return options
