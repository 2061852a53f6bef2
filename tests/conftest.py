import os

import pytest
from hypothesis import HealthCheck, settings

from support import checkpoints

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and OpenMP's idle threads spin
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
def smol():
    from pathlib import Path

    from huggingface_hub import snapshot_download

    return Path(snapshot_download(checkpoints.SMOL, allow_patterns=["*.json", "*.safetensors"]))
