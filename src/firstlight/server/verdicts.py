"""What becomes of a field that other servers know and that a route here does not declare."""

from typing import Any, NamedTuple

from firstlight.errors import RequestError

EMPTY: tuple[object, ...] = (0, "", [], {})  # false equals 0


class Verdict(NamedTuple):
    advice: str | None  # None if the field has no bearing on the answer
    neutral: tuple[object, ...] = EMPTY  # the values that ask for nothing, and so pass

    def check(self, name: str, value: Any) -> None:
        if self.advice and value not in self.neutral:
            raise RequestError(f"{name} is not supported: {self.advice}.", name)


def refused(names: str, advice: str, *neutral: object) -> dict[str, Verdict]:
    """Fields that would change the answer, unless they are empty or, where those are given, have a neutral value."""
    return dict.fromkeys(names.split(), Verdict(advice, neutral or EMPTY))


def without_bearing(names: str) -> dict[str, Verdict]:
    return dict.fromkeys(names.split(), Verdict(None))


EVERYWHERE = (
    refused("chat_template", "the server's --chat-template sets the template")
    | refused("prompt_embeds", "send text or token ids")
    | refused("mm_processor_kwargs", "the server's --mm-processor-kwargs sets these")
    | refused("media_io_kwargs", "pictures are decoded in one way")
    | refused("kv_transfer_params ec_transfer_params", "firstlight does not transfer caches")
    | refused("previous_response_id background", "this route keeps no responses")
    | refused("conversation", "this server keeps no conversations, so send the whole of it as input")
    | without_bearing("request_id session_id user")  # the endpoint has read request_id already
)
