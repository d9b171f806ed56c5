"""Sequence packing: bins, shared prefixes, the plan of a step and the layout of a microbatch."""

from nemo_rl.packing.bins import pack

__all__ = ["pack"]
