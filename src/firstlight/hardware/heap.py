"""Keeps the C heap from growing with each burst of requests. Only glibc has these calls, or needs them."""

import contextlib
import ctypes

ARENA_MAX, ARENAS = -8, 2


def share_arenas() -> None:
    """By default each checking thread gets a heap of its own, and keeps that heap's peak for good."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(ARENA_MAX, ARENAS)


def return_free_memory() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
