"""Shortens a conversation that does not fit the context, for `truncation: "auto"`."""

import bisect

from firstlight.errors import RequestError
from firstlight.server.openai.transcript import leading_system
from firstlight.server.openai.translation import prompt_length
from firstlight.server.replies import Json
from firstlight.server.service import Service


def truncated(service: Service, chat: Json, reply_tokens: int | None) -> Json:
    """Drops the oldest turns, and then the oldest steps of the last turn's tool loop, until a reply has room.

    The system prompt, the last question and the last step stay. If they are too long, their last tokens are kept.
    """
    context, messages = service.intake.context, chat["messages"]
    target = context - max(1, min(reply_tokens or context // 4, context // 2))
    system, roles = leading_system(messages), [message["role"] for message in messages]
    turns = [place for place, role in enumerate(roles) if role == "user"]
    question = turns[-1] if turns else len(system)
    # A step is a message of the model's with the results that follow it.
    steps = [place for place in range(question + 1, len(roles)) if roles[place] == "assistant"]
    starts = [len(system), *turns, *steps]

    def kept_from(start: int) -> Json:
        asked = [messages[question]] if turns and start > question else []
        return chat | {"messages": system + asked + messages[start:]}

    def fits(start: int, length: int) -> bool:
        try:
            return prompt_length(service, kept_from(start)) <= length
        except RequestError as error:
            if error.param != "prompt":
                raise
            return False  # too long even to count

    if fits(starts[0], context - 1):
        return chat
    start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(start, target))]
    return kept_from(start) | ({} if fits(start, context - 1) else {"truncate_prompt_tokens": target})
