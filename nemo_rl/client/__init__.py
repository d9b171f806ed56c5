"""The library: `connect`, a `Session`, and its `Model`s."""
