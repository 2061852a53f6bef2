"""Takes the port before anything slow happens."""

import errno
import socket

from firstlight.errors import Cause, StartError

BACKLOG = 4096


def _holder(port: int) -> str:
    import psutil

    try:
        listeners = [item for item in psutil.net_connections("tcp") if item.status == "LISTEN" and item.pid]
        pids = [item.pid for item in listeners if item.laddr and item.laddr.port == port]
        return f" by {psutil.Process(pids[0]).name()} (process {pids[0]})" if pids else ""
    except (psutil.Error, OSError):
        return ""


def listen(host: str, port: int) -> socket.socket:
    """Connections that arrive while the model loads wait in the backlog."""
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            fixes = "stop that program", f"or pass another port, such as --port {port % 65535 + 1}"
            raise StartError(Cause.PORT_IN_USE, f"Port {port} on {host} is in use{_holder(port)}.", *fixes) from error
        if code == errno.EACCES:
            raise StartError(Cause.BAD_ARGUMENT, f"This user may not take port {port}.", "pass --port 8000") from error
        fix = "pass --host 127.0.0.1 for this machine alone, or --host 0.0.0.0 for every interface"
        raise StartError(Cause.BAD_ARGUMENT, f"--host {host} is not an address of this machine.", fix) from error
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return server


def url_of(server: socket.socket, secure: bool = False) -> str:
    host, port = server.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
