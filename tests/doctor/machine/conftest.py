import shutil
import sys

import pytest

from firstlight.hardware import gpus, libcuda, loader
from support.machines import Environment, build_driver

_SETTINGS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CC", "CUDA_VISIBLE_DEVICES", "PYTHONPATH", "FIRSTLIGHT_LIBRARY")


@pytest.fixture(autouse=True)
def bare_host(monkeypatch):
    """Keeps this host's own CUDA libraries, settings and /dev/shm out of the rebuilt machines."""
    if gpus.nvidia_devices() or libcuda.find_libcuda().loaded:
        pytest.skip("a real driver would mix with the stand-in")
    for name in (*_SETTINGS, "TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.delenv(name, raising=False)
    cache = {name: paths for name, paths in loader.loader_cache().items() if not name.startswith("libcu")}
    monkeypatch.setattr(loader, "loader_cache", lambda: cache)
    usage = shutil.disk_usage(sys.prefix)._replace(free=2**34)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path / "env")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def install(*arguments, **options):
        folder = build_driver(tmp_path / "driver", *arguments, **options)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
        return folder

    return install
