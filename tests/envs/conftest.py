from functools import cache

import pytest

from tests.support import tool_model


@pytest.fixture(scope="session")
def tool_folder(tmp_path_factory):
    """The folder of the model that calls tools, by chat template."""
    return cache(
        lambda template=tool_model.KEEPS_HISTORY: tool_model.save_model(tmp_path_factory.mktemp("t"), template)
    )
