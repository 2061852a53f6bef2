"""This machine's network interfaces."""

import contextlib
import fcntl
import ipaddress
import socket

LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def interface_of(address: str) -> str | None:
    with contextlib.suppress(ValueError):
        address = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                if (
                    socket.inet_ntoa(fcntl.ioctl(handle, _GET_ADDRESS, name.encode().ljust(256, b"\0"))[20:24])
                    == address
                ):
                    return name
    return None
