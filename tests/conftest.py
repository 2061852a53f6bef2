import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from support import checkpoints

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}  # tests run side by side, and idle threads spin
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FIRSTLIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random-weight Qwen3. Tests that change it take `tiny_copy`."""
    return checkpoints.write_random(tmp_path_factory.mktemp("tiny"), "qwen3")


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A random-weight Qwen3-VL."""
    from support.pictures import write_seeing

    return write_seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a name of support.families to its checkpoint."""
    from support.families import write_family

    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp("family"), name))


def _downloaded(repository):
    from firstlight.checkpoint.hub import SMALL_FILES, WEIGHT_FILES, Hub

    return Hub(repository, None, None, None).fetch(SMALL_FILES + WEIGHT_FILES)


@pytest.fixture(scope="session")
def smol():
    return _downloaded(checkpoints.SMOL)


@pytest.fixture(scope="session")
def granite():
    return _downloaded(checkpoints.GRANITE)
