"""What one request may ask for. Each limit is well above real use; docs/server.md lists them."""

from firstlight.errors import RequestError

BODY_BYTES = 32 << 20
ALL_BODIES_BYTES = 512 << 20  # of the requests that are being read or checked
ALL_REPLIES_BYTES = 512 << 20  # of the large ones that clients are reading
HEADER_BYTES = 256 << 10
REQUEST_ID = 200  # characters
HEADER_SECONDS = 20
BODY_SECONDS = 20  # and one more for each BODY_RATE bytes that have arrived
BODY_RATE = 4096
BODY_SILENCE_SECONDS = 60
UNREAD_SECONDS = 300  # for which a client may take nothing of its reply
CHECK_SECONDS = 30  # of CPU time
MESSAGES = 50_000
PROMPT_CHARACTERS = 64 << 20  # as the chat template writes them
LOGPROBS = 2_000_000  # in a reply, or unread in a stream; each alternative counts
ECHO_BYTES = 64 << 20
JSON_DEPTH = 100
JSON_VALUES = 2_000_000
JSON_CONTAINERS = 1_000_000
TOKENIZED = 500_000  # tokens that /tokenize counts, where the context is shorter
CHOICES = 128
SEQUENCES = 2048  # prompts times choices
INPUTS = 16_384  # of a request to a model that pools
POOLED_NUMBERS = 1 << 24  # in all of that request's vectors
INPUTS_A_SEQUENCE = 16  # in the queue: they hold no cache while they wait, and end in one step
GRAMMAR_BYTES = 256 << 10
GRAMMAR_SECONDS = 5  # of CPU time, to compile one or to make one mask
GRAMMAR_MEMORY = 300 << 20
TOOLS = 512
STOP_STRINGS = 64
BAD_WORDS = 1024
LISTED_TOKENS = 128  # whose logprobs a request names
PATTERN_TOKENS = 4096  # of a repetition to detect
BEAM_TOKENS = 500_000  # of a request's prompts, times its beams: every step looks each beam up in the prefix cache
LENGTH_PENALTY = 40  # either way, so that a length to this power stays a finite number
PICTURE_BYTES = 32 << 20  # of a file
PICTURE_PIXELS = 80_000_000  # before it is resized
PICTURE_ASPECT = 200
PICTURE_SECONDS = 30  # of CPU time, to decode one
PICTURE_MEMORY = 2 << 30
FETCH_SECONDS = 20  # for all of a request's pictures
FETCHES_AT_ONCE = 32
REDIRECTS = 5
QUEUED_PICTURE_BYTES = 2 << 30
PHRASE_LENGTH = 1024  # of a stop string or a bad word


def check_limit(amount: int, limit: int, what: str, param: str | None = None) -> None:
    if amount > limit:
        raise RequestError(f"The request has {amount:,} {what}, above the limit of {limit:,}.", param)
