"""firstlight serve"""

import asyncio
import contextlib
import resource

from firstlight.config.command_line import parse_command_line
from firstlight.console import log, start_logging
from firstlight.hardware.heap import share_arenas
from firstlight.server.address import is_exposed, listen, listen_on_path, url_of
from firstlight.server.preflight import check_extras, check_text, tls_context

OPEN_FILES = 65536


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard if hard > 0 else OPEN_FILES)), hard))


def run(arguments: list[str]) -> int:
    settings, _ = parse_command_line("firstlight serve MODEL [flags]", arguments)
    start_logging(settings.log_level)
    check_text(settings)
    check_extras(settings)
    secure = tls_context(settings) is not None
    _allow_many_connections()
    share_arenas()
    with listen_on_path(settings.uds) if settings.uds else listen(settings.host, settings.port) as listener:
        from firstlight.server.serve import serve
        from firstlight.startup.start import start

        started = start(settings, url_of(listener, secure))
        if is_exposed(listener) and not settings.api_key:
            log.warning("Anyone who can reach %s can use this server. Pass --api-key to require a key.", settings.host)
        asyncio.run(serve(started, listener))
    return 0
