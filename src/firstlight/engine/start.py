"""From settings to a running engine."""

from dataclasses import dataclass

from firstlight.config.settings import Settings
from firstlight.console import log, start_logging
from firstlight.engine.core import Engine
from firstlight.engine.intake import Intake
from firstlight.engine.plan import StartPlan, make_plan
from firstlight.engine.source import fetch_weights, find_config
from firstlight.engine.text_kit import load_text_kit
from firstlight.runner.runner import Runner
from firstlight.workers.local import LocalWorker


@dataclass(frozen=True)
class Started:
    plan: StartPlan
    intake: Intake
    engine: Engine


def start(settings: Settings) -> Started:
    start_logging(settings.log_level)
    plan = make_plan(settings, fetch_weights(settings, find_config(settings)))
    text = load_text_kit(settings, plan.source, plan.model.spec.vocabulary)
    for notice in plan.notices:
        log.warning(notice)
    workers = LocalWorker(Runner(plan.model, plan.target, plan.kernels, plan.memory.capacity))
    return Started(plan, Intake(plan, text), Engine(workers, plan.limits, text, settings.seed))
