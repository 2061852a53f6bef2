"""firstlight selftest"""

from firstlight.config.command_line import parse_command_line
from firstlight.console import table
from firstlight.engine.devices import choose_devices
from firstlight.kernels import selection
from firstlight.kernels.chains import SLOTS


def run(arguments: list[str]) -> int:
    settings, _ = parse_command_line(
        "firstlight selftest [--device D] [--kernels K] [--dtype T]", arguments, None, False
    )
    devices = choose_devices(settings, {"bfloat16"}, grouped_scales=True, gpus=None)
    print(f"{devices.title}, {devices.target.dtype}", flush=True)
    verdicts = selection.judge(SLOTS, devices.target, exhaustive=True)
    first = {verdict.slot: verdict for verdict in reversed(verdicts) if verdict.serves}
    rows = [
        (item.slot, item.kernel, item.outcome, "chosen" if first.get(item.slot) is item else item.reason)
        for item in verdicts
    ]
    print(table([("op", "kernel", "result", ""), *rows]), flush=True)
    selection.chosen(verdicts, devices.target)
    return int(any(verdict.outcome == "failed" for verdict in verdicts))
