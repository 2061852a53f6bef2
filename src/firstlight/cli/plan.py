"""firstlight plan"""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from firstlight.checkpoint.contents import tokenizer_file
from firstlight.config.command_line import parse_command_line
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError
from firstlight.fallback.tokenizer import can_convert
from firstlight.server import address, preflight
from firstlight.startup import ranks
from firstlight.startup.adapters import check_adapters
from firstlight.startup.devices import parse_gpus, rank_count
from firstlight.startup.plan import StartPlan, check_flags, draft_plan, select_kernels
from firstlight.startup.report import plan_json, plan_table
from firstlight.startup.source import Finder
from firstlight.startup.speculation import check_tokenizer, find_draft
from firstlight.startup.text import load_text

FLAGS = {
    "gpus SPEC": "Plan for GPUs that are elsewhere, such as 8xH800. With no parallel size, all are used.",
    "json": "Print the plan as JSON.",
}
EMPTY_TOKENIZER = {"model": {"type": "BPE", "vocab": {}, "merges": []}}


def _check_server(settings: Settings, is_here: bool) -> None:
    """What `serve` checks before it looks at the model. Another machine has its own packages and ports."""
    preflight.check_text(settings)
    if is_here:
        preflight.check_extras(settings)
        ranks.check_extras(settings)
    preflight.tls_context(settings)
    if is_here and settings.uds:
        address.listen_on_path(settings.uds).close()
        os.unlink(settings.uds)
    elif is_here and settings.given & {"host", "port"}:  # the default port may well be that of a running server
        address.listen(settings.host, settings.port if "port" in settings.given else 0).close()


def _over_all(settings: Settings, gpus: int, planned: Callable[[Settings], StartPlan]) -> StartPlan:
    """On as many GPUs as the model can use: the largest tensor size that it allows, and a pipeline over the rest."""
    splits = [(size, used // size) for used in range(gpus, 1, -1) for size in range(used, 0, -1) if used % size == 0]
    for size, stages in splits:
        try:
            return planned(dataclasses.replace(settings, tensor_parallel_size=size, pipeline_parallel_size=stages))
        except StartError as error:
            if error.cause is not Cause.TENSOR_PARALLEL_INDIVISIBLE:
                raise
    return planned(settings)


def _check_text(plan: StartPlan, finder: Finder, draft: Finder | None) -> list[str]:
    """Loads the tokenizer, the template and the sampling defaults, as `serve` does. Returns notices."""
    settings, path = plan.settings, finder.tokenizer_path()
    if (
        plan.source.has_weights
        or not finder.is_local
        or settings.tokenizer
        or tokenizer_file(path)
        or can_convert(path)
    ):
        if draft and plan.draft and (draft.at_hand().has_weights or tokenizer_file(draft.tokenizer_path())):
            check_tokenizer(settings, path, draft.tokenizer_path())
        return load_text(plan, path).notices
    if not settings.chat_template:  # only the model's template can tell whether a parser's name will do
        settings = dataclasses.replace(settings, tool_call_parser=None, reasoning_parser=None)
    with tempfile.TemporaryDirectory(prefix="firstlight-") as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(EMPTY_TOKENIZER))
        notices = load_text(dataclasses.replace(plan, settings=settings), Path(folder)).notices
    return [*notices, "There are no tokenizer files here, so the tokenizer and its chat template were not checked."]


def run(arguments: list[str]) -> int:
    settings, given = parse_command_line("firstlight plan MODEL [flags]", arguments, FLAGS)
    gpus = parse_gpus(given["gpus"]) if "gpus" in given else None
    _check_server(settings, not gpus)
    finder = Finder(settings)
    notices = finder.notices + check_flags(settings, finder.declared)
    source, draft = finder.at_hand(), find_draft(settings)

    def planned(own: Settings) -> StartPlan:
        return draft_plan(own, source, notices, gpus, draft_source=draft.at_hand() if draft else None)

    is_split_open = rank_count(settings) == 1 and "tensor-parallel-size" not in settings.given
    plan = _over_all(settings, len(gpus), planned) if gpus and is_split_open else planned(settings)
    notes = _check_text(plan, finder, draft)
    notes += check_adapters(plan.model.adapters, plan.devices.target.dtype, finder.adapters)
    if is_split_open and rank_count(own := plan.settings) > 1:
        stages = f" -pp {own.pipeline_parallel_size}" * (own.pipeline_parallel_size > 1)
        notes.append(f"To serve it so, pass -tp {own.tensor_parallel_size}{stages}.")
    plan = select_kernels(dataclasses.replace(plan, notices=plan.notices + notes))
    if given.get("json"):
        print(json.dumps(plan_json(plan), indent=2))
        return 0
    estimate = [] if source.has_weights else ["There are no weight files here, so sizes come from config.json."]
    print(plan_table(plan), *(f"note: {notice}" for notice in [*plan.notices, *estimate]), sep="\n")
    return 0
