"""Loads a request's pictures, and gives each its tokens in the prompt."""

import dataclasses
import time
from collections.abc import Sequence

from firstlight.config import limits
from firstlight.config.settings import Settings
from firstlight.errors import RequestError
from firstlight.frontend.request import Prompt
from firstlight.models.layers.vision_spec import Vision
from firstlight.models.model import Model


def vision_for(model: Model, settings: Settings, count: int) -> Vision:
    """Refuses pictures that this engine cannot take."""
    most = settings.most_pictures
    if (network := model.network).vision is None:
        reason = f"firstlight serves {network.architecture} with" if network.is_multimodal else "this model takes"
        raise RequestError(f"The request has a picture, but {reason} only text.", "messages")
    if model.tower is None or count > most:
        raise RequestError(
            f"The request has {count} pictures, above the limit of {most} (--limit-mm-per-prompt).", "messages"
        )
    return model.tower.vision


def with_pictures(prompt: Prompt, sources: Sequence[object], model: Model, settings: Settings, context: int) -> Prompt:
    """The prompt holds one picture token for each source, which grows to that picture's size."""
    from firstlight.frontend.pictures.decoding import decode
    from firstlight.frontend.pictures.fetching import fetch

    vision, deadline = vision_for(model, settings, len(sources)), time.monotonic() + limits.FETCH_SECONDS
    marker, tokens, pictures = vision.tokens[1], list[int](), []
    if (marks := prompt.tokens.count(marker)) != len(sources):
        raise RequestError(
            f"The prompt has {marks} picture tokens (id {marker}) for {len(sources)} pictures.", "messages"
        )
    waiting, room = iter(sources), context - len(prompt.tokens) + len(sources)
    for token in prompt.tokens:
        if token != marker:
            tokens.append(token)
            continue
        source = next(waiting)
        source = fetch(source, settings, deadline) if isinstance(source, str) else source
        picture = decode(source, vision, max(0, min(room, vision.most_tokens(context))))
        pictures.append(dataclasses.replace(picture, start=len(tokens)))
        tokens += [marker] * (picture.rows * picture.columns)
        room -= picture.rows * picture.columns
    return dataclasses.replace(prompt, tokens=tokens, pictures=tuple(pictures))
