"""What one request may ask for. Each limit is well above real use; docs/server.md lists them."""

from firstlight.errors import RequestError

BODY_BYTES = 32 << 20
ALL_BODIES_BYTES = 512 << 20  # of the requests that are being read or checked
BODY_SILENCE_SECONDS = 60
JSON_DEPTH = 100
JSON_VALUES = 2_000_000
TOKENIZED = 500_000  # tokens that /tokenize counts, where the context is shorter
CHOICES = 128
SEQUENCES = 2048  # prompts times choices
GRAMMAR_BYTES = 256 << 10
TOOLS = 512
STOP_STRINGS = 64
BAD_WORDS = 1024
PICTURE_BYTES = 32 << 20  # of a file
PICTURE_PIXELS = 80_000_000  # before it is resized
PICTURE_ASPECT = 200
FETCH_SECONDS = 20  # for all of a request's pictures
FETCHES_AT_ONCE = 32
REDIRECTS = 5
QUEUED_PICTURE_BYTES = 2 << 30
PHRASE_LENGTH = 1024  # of a stop string or a bad word


def check_limit(amount: int, limit: int, what: str, param: str | None = None) -> None:
    if amount > limit:
        raise RequestError(f"The request has {amount:,} {what}, above the limit of {limit:,}.", param)
