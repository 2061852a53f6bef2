import shutil
import sys

import pytest

from firstlight.doctor.machine import examine
from firstlight.errors import Cause
from firstlight.hardware.gpus import DriverProblem, find_driver, may_have_nvidia, nvidia_devices, visible_gpus
from support.machines import A10, CRASH, RTX_PRO_6000, THOR


def causes(env):
    return [found.cause for found in examine(env.python).findings]


def test_gpus_come_from_nvml(driver, monkeypatch):
    driver([A10, RTX_PRO_6000], "570.148.08")
    found = find_driver()
    assert (found.version, found.cuda_major, found.problem) == ("570.148.08", 12, None)
    seen = [(gpu.name, gpu.capability, gpu.total_memory, gpu.free_memory) for gpu in found.gpus]
    assert seen == [(gpu.name, gpu.capability, gpu.total, gpu.free) for gpu in (A10, RTX_PRO_6000)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,7,0")
    assert visible_gpus(found.gpus) == found.gpus[1:]


def test_gpus_come_from_libcuda_where_there_is_no_nvml(driver):
    driver([THOR], nvml_status=None)
    assert [gpu.capability for gpu in find_driver().gpus] == [(11, 0)]


def test_gpus_come_from_torch_where_there_is_no_driver_library(env):
    env.add_torch(on_import="cuda.get_device_capability = lambda index: (11, 0)")
    assert causes(env) == [Cause.TORCH_ARCH_UNSUPPORTED]


def test_no_driver_is_silent(capfd):
    assert find_driver().problem is DriverProblem.ABSENT
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("nvml", "cuda", "cause", "fix"),
    [
        (18, 0, Cause.DRIVER_LIBRARY_MISMATCH, "Reboot"),
        (0, 803, Cause.DRIVER_LIBRARY_MISMATCH, "Reboot"),
        (0, 802, Cause.DRIVER_LIBRARY_MISMATCH, "fabricmanager"),
        (0, 804, Cause.DRIVER_TOO_OLD, "compat"),
        (9, 100, Cause.DRIVER_NOT_VISIBLE, "modprobe"),
        (CRASH, 0, Cause.DRIVER_NOT_VISIBLE, "dmesg"),
    ],
)
def test_a_driver_that_fails(env, driver, nvml, cuda, cause, fix):
    driver(nvml_status=nvml, cuda_status=cuda)
    (found,) = examine(env.python).findings
    assert found.cause is cause
    assert fix in found.fixes[0].en


def test_a_missing_driver_matters_only_with_a_device(env, tmp_path, monkeypatch):
    env.add_torch()
    assert causes(env) == []
    for slot, kind in (("0000:01:00.0", "0x030200"), ("0000:01:00.1", "0x040300")):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        (folder / "vendor").write_text("0x10de\n")
        (folder / "class").write_text(kind)
    devices = nvidia_devices(tmp_path)
    assert [device.name for device in devices] == ["0000:01:00.0"]
    monkeypatch.setattr(sys.modules["firstlight.doctor.machine.survey"], "nvidia_devices", lambda: devices)
    assert causes(env) == [Cause.DRIVER_NOT_VISIBLE]


@pytest.mark.parametrize("sign", ["dev/nvidia0", "dev/nvidiactl", "dev/nvmap", "usr/lib/wsl/lib/libcuda.so.1"])
def test_any_sign_of_a_gpu_is_worth_asking_the_driver(tmp_path, monkeypatch, sign):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert not may_have_nvidia(tmp_path)
    (tmp_path / sign).parent.mkdir(parents=True)
    (tmp_path / sign).touch()
    assert may_have_nvidia(tmp_path)


def test_a_driver_too_old_for_torch(env, driver):
    driver([RTX_PRO_6000], "570.148.08")
    env.add_torch()
    (found,) = examine(env.python).findings
    assert found.cause is Cause.DRIVER_TOO_OLD
    assert "580" in found.fixes[0].en
    assert "whl/cu128" in found.fixes[1].en
    env.add_torch("2.9.0+cu129", "12.9")
    assert causes(env) == []


def test_a_cpu_build_of_torch_matters_only_with_a_gpu(env, driver):
    env.add_torch("2.9.0+cpu", None)
    assert causes(env) == []
    driver()
    assert causes(env) == [Cause.TORCH_ARCH_UNSUPPORTED]


def test_a_compiler_and_headers_matter_only_with_a_gpu(env, driver, monkeypatch):
    env.add_torch()
    env.add_triton("3.6.0")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert causes(env) == []
    driver()
    assert causes(env) == [Cause.COMPILER_MISSING]
    monkeypatch.delenv("CC")
    env.write("headless.pth", "import sysconfig; sysconfig.get_paths = lambda scheme: {'include': '/nowhere'}")
    (found,) = examine(env.python).findings
    assert "/nowhere/Python.h" in found.evidence[0].text


def test_small_shared_memory_matters_with_several_gpus(env, driver, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert causes(env) == []
    driver([A10, A10])
    assert causes(env) == [Cause.SHARED_MEMORY_TOO_SMALL]
