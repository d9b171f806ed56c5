import pytest

from tests.support import tool_model
from tests.support.protocols import lender


@pytest.fixture(scope="module")
def lend(tool_folder):
    """Episodes of a model whose template prints its tools whole, and has a field for reasoning."""
    with lender(tool_folder(tool_model.PRINTS_EVERYTHING)) as lend:
        yield lend


@pytest.fixture(scope="module")
def lend_with_images(image_tool_folder):
    with lender(image_tool_folder) as lend:
        yield lend
