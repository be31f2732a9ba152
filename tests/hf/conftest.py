import pytest

from tests.hf.generation_helpers import make_model


@pytest.fixture
def model(device):
    return make_model(device)
