"""firstlight serve"""

import asyncio

from firstlight.config.command_line import parse_command_line
from firstlight.server.address import listen


def run(arguments: list[str]) -> int:
    settings = parse_command_line("firstlight serve", arguments)
    with listen(settings.host, settings.port) as listener:
        from firstlight.engine.start import start
        from firstlight.server.serve import serve

        asyncio.run(serve(start(settings), listener))
    return 0
