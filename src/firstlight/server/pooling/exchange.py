"""What the pooling routes share: their requests to the engine, and the fields around their replies."""

import dataclasses
import hashlib
import time
from collections.abc import Iterable, Sequence

import numpy as np

from firstlight.config import limits
from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.frontend.pooling.call import pooling_request
from firstlight.frontend.pooling.tasks import require_task
from firstlight.frontend.request import Prompt, Request
from firstlight.ir.floats import Array
from firstlight.server.pooling.protocol import PoolingBody
from firstlight.server.replies import Json
from firstlight.server.service import Service

NUMBER_BYTES, ENTRY_BYTES = 22, 100  # of JSON, to estimate the size of a reply


class PoolingExchange:
    streams = False

    def __init__(self, service: Service, body: PoolingBody, task: str | None, prefix: str, request_id: str) -> None:
        self._service, self._common = service, body
        self._adapter = service.check_model(body.model)
        self.pooling = require_task(service.intake.pooling, task)
        self.id = f"{prefix}-{request_id}"
        self.requests: list[Request] = []
        if body.priority and service.settings.scheduling_policy != "priority":
            raise RequestError("priority needs an engine started with --scheduling-policy priority.", "priority")

    def check_count(self, count: int, name: str) -> None:
        """Refuses no inputs or too many, before any is tokenized."""
        if not count:
            raise RequestError(f"{name} is empty.", name)
        most = min(limits.INPUTS, limits.POOLED_NUMBERS // self.pooling.width)
        if count > most:
            raise RequestError(f"{name} has {count:,} entries, above the limit of {most:,}. Send them in parts.", name)

    def add(self, prompts: Iterable[Prompt], name: str) -> None:
        """Makes a request of each prompt, and stops as soon as they hold more tokens than the queue may."""
        body, tokens, most = self._common, 0, self._service.settings.max_num_queued_tokens
        salt = body.cache_salt and hashlib.sha256(body.cache_salt.encode()).hexdigest()  # it may be long
        for prompt in prompts:
            limits.check_limit(tokens := tokens + len(prompt.tokens), most, "or more tokens", name)
            if salt or self._adapter:
                prompt = dataclasses.replace(prompt, cache_salt=salt, adapter=self._adapter)
            self.requests.append(pooling_request(self.id, prompt, body.priority or 0))

    def size_of(self, delta: Delta) -> int:
        return ENTRY_BYTES + NUMBER_BYTES * self.pooling.width

    def vectors(self, deltas: list[Delta]) -> Array:
        """A row for each request, in their order."""
        found = {delta.request: delta.pooled for delta in deltas}
        return np.array([found[request] for request in self.requests])

    @property
    def usage(self) -> Json:
        tokens = sum(len(request.prompt.tokens) for request in self.requests)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    @property
    def model_name(self) -> str:
        return self._service.name_of(self._adapter)

    def listing(self, entries: Sequence[object]) -> Json:
        usage = self.usage | {"completion_tokens": 0, "prompt_tokens_details": None}
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self.model_name}
        return head | {"data": entries, "usage": usage}
