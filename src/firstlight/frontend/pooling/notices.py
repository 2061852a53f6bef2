"""Warnings about requests that are served, but perhaps not as their sender expects."""

import functools

from firstlight.console import log


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s This is logged once.", message)
