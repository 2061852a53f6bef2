"""What every route works with."""

import time
from dataclasses import dataclass, field

from firstlight.config.settings import Settings
from firstlight.engine.intake import Intake
from firstlight.errors import RequestError
from firstlight.server.bridge import Bridge


@dataclass
class Service:
    settings: Settings
    intake: Intake
    bridge: Bridge
    started: int = field(default_factory=lambda: int(time.time()))

    @property
    def model_name(self) -> str:
        return self.settings.model_names[0]

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.model_names:
            served = ", ".join(self.settings.model_names)
            raise RequestError(f"The model {name!r:.200} does not exist. This server has: {served}.", "model", 404)
