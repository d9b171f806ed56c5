import pytest

from tests.support import templates
from tests.support.inputs import Inputs


@pytest.fixture(scope="session")
def character_model(tmp_path_factory):
    return templates.save_model(tmp_path_factory.mktemp("characters"))


@pytest.fixture
def inputs(character_model, tmp_path):
    return Inputs(character_model, tmp_path)
