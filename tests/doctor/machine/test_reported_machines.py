"""The machines of users' reports: each fails for real where it can, is named, and is cured by the fix."""

import os
import re
import subprocess

import pytest

from firstlight.doctor.machine import examine
from firstlight.errors import Cause
from firstlight.hardware import libcuda
from support.machines import A10, THOR, build_library, write_ptxas

THOR_ARCHS = "sm_80 sm_90 sm_100 sm_110 sm_120"


def command_in(fix):
    return re.search(r"`(.+?)`", fix.en)[1]


def add_vllm(env, tmp_path, cuda, flags=()):
    runtime = build_library(tmp_path / f"builder/libcudart.so.{cuda}")
    env.add_package("vllm", "0.11.0")
    return build_library(env.site / "vllm/_C.abi3.so", needs=[runtime], flags=flags)


def test_thor_with_a_cuda_12_torch(env, driver):
    driver([THOR])
    env.add_torch("2.8.0+cu129", "12.9", "sm_80 sm_90 sm_100 sm_120 compute_120")
    report = examine(env.python)
    (found,) = report.findings
    assert found.cause is Cause.TORCH_ARCH_UNSUPPORTED
    assert "sm_110" in found.summary.en
    assert "sm_110" in found.summary.zh
    assert command_in(found.fixes[0]).endswith('"torch>=2.9" --index-url https://download.pytorch.org/whl/cu130')
    assert report.facts["gpu 0"] == "NVIDIA Thor, sm_110, 24.00 GiB"

    env.add_torch(archs=THOR_ARCHS)
    assert examine(env.python).findings == ()


def test_thor_with_a_cuda_12_ptxas(env, driver, tmp_path, monkeypatch):
    driver([THOR])
    env.add_torch(archs=THOR_ARCHS)
    env.add_triton("3.6.0", "12.8", "sm_90a sm_101a sm_120a")
    newer = write_ptxas(env.site / "nvidia/cu13/bin/ptxas", "99.0", "sm_110a")
    (found,) = examine(env.python).findings
    assert found.cause is Cause.PTXAS_TOO_OLD
    assert f"TRITON_PTXAS_BLACKWELL_PATH={newer}" in command_in(found.fixes[0])

    monkeypatch.setenv("TRITON_PTXAS_PATH", str(newer))  # which Triton 3.6 does not read for this GPU
    assert [each.cause for each in examine(env.python).findings] == [Cause.PTXAS_TOO_OLD]
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(newer))
    assert examine(env.python).findings == ()


def test_a_cuda_12_vllm_beside_a_cuda_13_torch(env, driver, tmp_path):
    driver([THOR])
    env.add_torch(archs=THOR_ARCHS)
    build_library(env.site / "nvidia/cu13/lib/libcudart.so.13")
    add_vllm(env, tmp_path, 12)
    (found,) = examine(env.python).findings
    assert found.cause is Cause.CUDA_RUNTIME_MISSING
    assert "vllm/_C.abi3.so needs libcudart.so.12" in found.evidence[0].text
    assert "CUDA 13 build of vLLM" in found.fixes[0].en

    add_vllm(env, tmp_path, 13)
    assert examine(env.python).findings == ()


def test_one_cuda_runtime_linked_as_another(env, driver, tmp_path):
    folder = driver()
    env.add_torch()
    (folder / "libcudart.so.12").symlink_to(build_library(env.site / "nvidia/cu13/lib/libcudart.so.13"))
    add_vllm(env, tmp_path, 12)
    assert [found.cause for found in examine(env.python).findings] == [Cause.CUDA_LIBRARY_CONFLICT]


def links_as_triton_does(folder, tmp_path):
    command = ["gcc", "-shared", "-o", tmp_path / "utils.so", "-x", "c", os.devnull, f"-L{folder}", "-lcuda"]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def a10(env, driver):
    env.add_torch("2.7.1+cu126", "12.6", "sm_70 sm_80 sm_86 sm_90")
    return driver([A10] * 4, "570.148.08", link=False)


def test_a10_without_libcuda_so(env, a10, tmp_path, monkeypatch):
    env.add_triton("3.3.1")
    assert not links_as_triton_does(a10, tmp_path)
    (found,) = examine(env.python).findings
    assert found.cause is Cause.LIBCUDA_LINK_MISSING

    monkeypatch.setenv("HOME", str(tmp_path))
    script = command_in(found.fixes[0]) + " && echo $TRITON_LIBCUDA_PATH"
    private = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.strip()
    assert links_as_triton_does(private, tmp_path)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", private)
    assert examine(env.python).findings == ()


def test_a_newer_triton_needs_no_libcuda_so(env, a10):
    env.add_triton("3.6.0")
    assert examine(env.python).findings == ()


def test_triton_ignores_ld_library_path_once_the_cache_has_the_driver(env, a10, tmp_path, monkeypatch):
    env.add_triton("3.3.1")
    (a10 / "libcuda.so").symlink_to("libcuda.so.1")
    assert examine(env.python).findings == ()
    cached = build_library(tmp_path / "system/libcuda.so.1")
    monkeypatch.setattr(libcuda, "loader_cache", lambda: {"libcuda.so.1": [cached]})
    assert [found.cause for found in examine(env.python).findings] == [Cause.LIBCUDA_LINK_MISSING]


def test_a_stub_may_be_linked_but_not_loaded(env, a10, tmp_path, monkeypatch):
    env.add_triton("3.3.1")
    stub = build_library(tmp_path / "stubs/libcuda.so", "int cuInit(int f) { return 34; }", soname="libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{stub.parent}:{a10}")
    (found,) = examine(env.python).findings
    assert found.cause is Cause.LIBCUDA_LINK_MISSING
    assert not any(str(stub.parent) in fix.en for fix in found.fixes)

    monkeypatch.setenv("LIBRARY_PATH", str(stub.parent))
    assert examine(env.python).findings == ()

    stub.with_name("libcuda.so.1").symlink_to(stub)
    (found,) = examine(env.python).findings
    assert found.cause is Cause.DRIVER_NOT_VISIBLE
    assert "stubs" in found.fixes[0].en
