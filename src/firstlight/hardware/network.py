"""This machine's network interfaces."""

import contextlib
import ipaddress
import socket

LOOPBACK = "127.0.0.1"


def interface_of(address: str) -> str | None:
    import psutil  # late, since a model on one device runs without it

    with contextlib.suppress(ValueError):
        address = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.family == socket.AF_INET and entry.address == address for entry in entries):
            return name
    return None
