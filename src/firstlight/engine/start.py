"""From settings to a running engine."""

import os
from dataclasses import dataclass

from firstlight.config.settings import Settings
from firstlight.console import log, start_logging
from firstlight.engine.core import Engine
from firstlight.engine.intake import Intake
from firstlight.engine.plan import StartPlan, draft_plan, select_kernels
from firstlight.engine.report import plan_table
from firstlight.engine.source import Finder
from firstlight.engine.text_kit import load_text_kit
from firstlight.runner.runner import Runner
from firstlight.workers.local import LocalWorker


@dataclass(frozen=True)
class Started:
    plan: StartPlan
    intake: Intake
    engines: list[Engine]  # one a replica


def start(settings: Settings, address: str | None = None) -> Started:
    start_logging(settings.log_level)
    finder = Finder(settings)
    if not finder.is_local:
        draft_plan(settings, finder.declared)  # refuse what cannot work before a long download
    plan = draft_plan(settings, finder.with_weights())
    text = load_text_kit(settings, plan.source, finder.tokenizer_folder(), plan.model.spec.vocabulary)
    plan = select_kernels(plan)
    log.info("%s", plan_table(plan, address))
    for notice in plan.notices:
        log.warning("%s", notice)
    if settings.cpu_cores:
        os.sched_setaffinity(0, settings.cpu_cores)
    runner = Runner(plan.model, plan.shards[0], plan.devices.target, plan.kernels, plan.memory.capacity)
    return Started(plan, Intake(plan, text), [Engine(LocalWorker(runner), plan.limits, text, settings)])
