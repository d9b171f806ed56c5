"""The model is shown each function's name, type hints and docstring."""


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: A number.
        b: Another.
    """
    return a + b


def subtract(a: int, b: int) -> int:
    """Subtract.

    Args:
        a: A number.
        b: What to take away.
    """
    return a - b


def multiply(a: int, b: int) -> int:
    """Multiply.

    Args:
        a: A number.
        b: Another.
    """
    return a * b


TOOLS = [add, subtract, multiply]
