"""Sequence packing: from a batch of sequences to each rank's microbatches. It knows no model and no process group.

`plan.py` assigns sequences to ranks and microbatches, using the prefix tree of `prefixes.py` and the bin packers of
`bins.py`. `layout.py` builds a microbatch's tensors, and `segments.py` describes them to attention and recurrences.
"""

from nemo_rl.packing.bins import pack

__all__ = ["pack"]
