import shutil
import struct
import subprocess

import pytest

from firstlight.doctor.machine import examine
from firstlight.errors import Cause
from firstlight.hardware.fatbin import gpu_code
from support.machines import THOR, build_library

USES_HELPER = "int helper(void); int use(void) { return helper(); }"
HELPER = "int helper(void) { return 1; }"


@pytest.fixture
def module(env):
    env.add_torch()
    env.add_package("vllm", "0.11.0", requires="torch==2.8.0")
    return env.site / "vllm/_C.abi3.so"


def causes(env):
    return [found.cause for found in examine(env.python).findings]


def really_loads(env, path):
    command = [env.python, "-c", "import ctypes, sys, torch; ctypes.CDLL(sys.argv[1])", path]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize(("tags", "loads"), [("--disable-new-dtags", True), ("--enable-new-dtags", False)])
def test_an_rpath_is_inherited_and_a_runpath_is_not(env, module, tags, loads):
    inner = build_library(env.site / "vllm.libs/libinner.so.1")
    outer = build_library(env.site / "vllm.libs/libouter.so.1", needs=[inner])
    build_library(module, needs=[outer], flags=[f"-Wl,{tags},-rpath,$ORIGIN/../vllm.libs"])
    assert really_loads(env, module) == loads
    assert causes(env) == ([] if loads else [Cause.PACKAGE_VERSION_CONFLICT])


def test_what_torch_loads_needs_no_path(env, module, tmp_path):
    runtime = build_library(tmp_path / "anywhere/libcudart.so.13")
    build_library(module, needs=[runtime])
    assert causes(env) == [Cause.CUDA_RUNTIME_MISSING]
    env.add_torch(on_import=f"import ctypes; ctypes.CDLL({str(runtime)!r})")
    assert really_loads(env, module)
    assert causes(env) == []


@pytest.mark.parametrize(
    ("name", "version", "cause"),
    [
        ("libm.so.6", "GLIBC_2.99", Cause.SYSTEM_LIBRARY_TOO_OLD),
        ("libnvJitLink.so.12", "libnvJitLink.so.12.4", Cause.CUDA_LIBRARY_CONFLICT),
    ],
)
def test_a_symbol_version_that_the_library_lacks(env, module, tmp_path, name, version, cause):
    newer = build_library(tmp_path / "builder" / name, HELPER, version=version)
    build_library(env.site / "vllm/libs/libnvJitLink.so.12", HELPER, version="OLDER")
    build_library(module, USES_HELPER, needs=[newer], flags=["-Wl,-rpath,$ORIGIN/libs"])
    assert not really_loads(env, module)
    (found,) = examine(env.python).findings
    assert found.cause is cause
    assert version in found.summary.en


def test_a_symbol_that_this_torch_lacks(env, module):
    c10 = build_library(env.site / "torch/lib/libc10.so", HELPER.replace("helper", "_ZN3c103newEv"))
    build_library(module, USES_HELPER.replace("helper", "_ZN3c103newEv"), needs=[c10])
    assert causes(env) == []
    build_library(module, USES_HELPER.replace("helper", "_ZN3c103oldEv"), needs=[c10])
    (found,) = examine(env.python).findings
    assert found.cause is Cause.TORCH_ABI_MISMATCH
    assert "torch==2.8.0" in found.fixes[0].en


def test_an_optional_cuda_module_on_a_cpu_machine_is_a_note(env, tmp_path):
    env.add_torch("2.9.0+cpu", None)
    build_library(env.site / "extra/_kernels.abi3.so", needs=[build_library(tmp_path / "libcudart.so.12")])
    report = examine(env.python)
    assert report.findings == ()
    assert any("libcudart.so.12" in note.en for note in report.notes)


def test_damaged_files_are_survived(env, module):
    whole = build_library(module).read_bytes()
    for content in (b"", b"text", whole[:200], whole[:64] + b"\xff" * (len(whole) - 64)):
        module.write_bytes(content)
        assert examine(env.python).facts["vllm"] == "0.11.0"


def with_cubins(*archs):
    entries = b"".join(struct.pack("<H2xIQ12xI8xQ16x", 2, 64, 0, arch, 0) for arch in archs)
    blob = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    return f'__attribute__((section(".nv_fatbin"))) const unsigned char code[] = {{{", ".join(map(str, blob))}}};'


def test_an_extension_without_code_for_the_gpu(env, module, driver):
    driver([THOR])
    env.add_torch(archs="sm_110")
    build_library(module, with_cubins(90, 100, 120))
    assert causes(env) == [Cause.KERNEL_ARCH_UNSUPPORTED]
    build_library(module, with_cubins(90, 110))
    build_library(module.with_name("_flashmla_C.abi3.so"), with_cubins(90))
    assert causes(env) == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_gpu_code_from_nvcc(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(int *p) { *p = 1; }")
    targets = ["-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_86,code=[sm_86,compute_86]"]
    command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "k.cu", "-o", "k.so", *targets]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert gpu_code(tmp_path / "k.so") == ("sm_86", "sm_90a", "compute_86")
