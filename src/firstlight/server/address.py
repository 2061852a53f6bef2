"""Takes the port before anything slow happens."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat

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


def listen_on_path(path: str) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    try:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as visitor:
            if stat.S_ISSOCK(os.stat(path).st_mode) and visitor.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)  # left by a server that has ended
        server.bind(path)
    except OSError as error:
        server.close()
        cause = Cause.PORT_IN_USE if error.errno == errno.EADDRINUSE else Cause.BAD_ARGUMENT
        raise StartError(
            cause, f"--uds {path} cannot be used: {error.strerror or error}.", "pass another path"
        ) from error
    server.listen(BACKLOG)
    return server


def is_exposed(server: socket.socket) -> bool:
    return server.family != socket.AF_UNIX and not ipaddress.ip_address(server.getsockname()[0]).is_loopback


def url_of(server: socket.socket, secure: bool = False) -> str:
    if server.family == socket.AF_UNIX:
        return f"unix:{server.getsockname()}"
    host, port = server.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
