"""Replacing an attribute of another library for the length of a block."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, the attribute `name` of a module, class or object is `value`.

    Raises AttributeError if there is no such attribute, so that a change in the library cannot go unnoticed.
    """
    original = inspect.getattr_static(owner, name)  # unlike getattr, this keeps a staticmethod or classmethod wrapped
    was_inherited = name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
