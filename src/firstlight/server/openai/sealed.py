"""Reasoning in the opaque fields that clients send back: a thinking block's signature, and `encrypted_content`.

It is only encoded. The model's weights and its reasoning are no secret from the people who run this server.
"""

import base64

from firstlight.server.openai.translation import left_out

PREFIX = "firstlight:"


def seal(reasoning: str) -> str:
    return PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    try:
        if sealed.startswith(PREFIX):
            return base64.b64decode(sealed.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        pass
    left_out("encrypted or redacted reasoning", "only the service that wrote it can read it")
    return ""
