"""A policy worker on a GPU that is not there, for tests and for `nemo-rl estimate`."""
