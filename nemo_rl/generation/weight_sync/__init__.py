"""Bringing the policy's weights to the generator, and handing over the GPUs that they share."""
