"""firstlight serve"""

import asyncio

from firstlight.config.command_line import parse_command_line
from firstlight.server.address import listen, url_of


def run(arguments: list[str]) -> int:
    settings, _ = parse_command_line("firstlight serve MODEL [flags]", arguments)
    with listen(settings.host, settings.port) as listener:
        from firstlight.engine.start import start
        from firstlight.server.serve import serve

        asyncio.run(serve(start(settings, url_of(listener)), listener))
    return 0
