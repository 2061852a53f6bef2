import pytest

from support.scripted import scripted


@pytest.fixture(scope="module")
def actor(tiny):
    with scripted(tiny, max_model_len=1024) as server:
        yield server
