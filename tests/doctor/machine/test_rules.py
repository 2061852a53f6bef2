import pytest

from firstlight.hardware.compatibility import runs_on
from firstlight.hardware.torch_wheels import suitable_wheel


@pytest.mark.parametrize(
    ("arch", "fit", "unfit"),
    [
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (8, 7), (9, 0)]),
        ("sm_87", [(8, 7)], [(8, 9)]),
        ("sm_100", [(10, 0), (10, 3)], [(10, 1), (11, 0), (12, 0)]),
        ("sm_101", [(10, 1), (11, 0)], [(10, 3)]),
        ("compute_90", [(9, 0), (11, 0), (12, 1)], [(8, 9)]),
        ("compute_120", [(12, 1)], [(11, 0)]),
        ("sm_120a", [(12, 0)], [(12, 1)]),
        ("compute_90a", [(9, 0)], [(10, 0)]),
        ("sm_120f", [(12, 0), (12, 1)], [(11, 0)]),
        ("compute_100f", [(10, 3)], [(12, 0)]),
        ("gfx90a", [], [(9, 0)]),
    ],
)
def test_where_code_runs(arch, fit, unfit):
    assert [gpu for gpu in fit + unfit if runs_on([arch], gpu)] == fit


@pytest.mark.parametrize(
    ("gpus", "driver_cuda", "machine", "expected"),
    [
        ([(8, 6)], 13, "x86_64", ("13.0", None)),
        ([(8, 6)], 12, "x86_64", ("12.6", None)),
        ([(9, 0)], 11, "x86_64", ("11.8", None)),
        ([(7, 0)], 13, "x86_64", ("12.6", None)),
        ([(8, 6), (12, 0)], 12, "x86_64", ("12.8", None)),
        ([(11, 0)], 12, "aarch64", ("13.0", 580)),
        ([(8, 7)], 12, "aarch64", None),
    ],
)
def test_the_wheel_for_a_machine(gpus, driver_cuda, machine, expected):
    wheel = suitable_wheel(gpus, driver_cuda, machine=machine)
    assert (wheel and (wheel.cuda, wheel.driver_needed)) == expected
