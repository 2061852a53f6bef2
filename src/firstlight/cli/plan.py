"""firstlight plan"""

import dataclasses
import json

from firstlight.config.command_line import parse_command_line
from firstlight.config.settings import Settings
from firstlight.startup.devices import parse_gpus, rank_count
from firstlight.startup.plan import check_flags, draft_plan, select_kernels
from firstlight.startup.report import plan_json, plan_table
from firstlight.startup.source import Finder
from firstlight.startup.speculation import find_draft

FLAGS = {
    "gpus SPEC": "Plan for GPUs that are elsewhere, such as 8xH800. With no parallel size, all are used.",
    "json": "Print the plan as JSON.",
}


def _over_all(settings: Settings, gpus: int) -> Settings:
    return dataclasses.replace(settings, tensor_parallel_size=gpus) if rank_count(settings) == 1 else settings


def run(arguments: list[str]) -> int:
    settings, given = parse_command_line("firstlight plan MODEL [flags]", arguments, FLAGS)
    gpus = parse_gpus(given["gpus"]) if "gpus" in given else None
    if gpus and "tensor-parallel-size" not in settings.given:
        settings = _over_all(settings, len(gpus))
    finder = Finder(settings)
    source, draft = finder.at_hand(), find_draft(settings)
    notices = finder.notices + check_flags(settings, source)
    plan = select_kernels(draft_plan(settings, source, notices, gpus, draft_source=draft.at_hand() if draft else None))
    if given.get("json"):
        print(json.dumps(plan_json(plan), indent=2))
        return 0
    estimate = [] if source.has_weights else ["There are no weight files here, so sizes come from config.json."]
    print(plan_table(plan), *(f"note: {notice}" for notice in [*plan.notices, *estimate]), sep="\n")
    return 0
