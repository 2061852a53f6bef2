"""Where scripts written for vLLM get a logger of their own."""

from logging import getLogger as init_logger  # noqa: N813

__all__ = ["init_logger"]
