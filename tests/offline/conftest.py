import pytest

from firstlight import LLM


@pytest.fixture(scope="package")
def llm(tiny):
    return LLM(tiny, max_model_len=256)
