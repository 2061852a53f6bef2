"""Which network addresses a request may make the server fetch from."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL_UNICAST = IPv6Network("2000::/3")


def is_public(text: str) -> bool:
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):
        inner = IPv4Address(int(address) & 0xFFFFFFFF) if address in NAT64 else address.ipv4_mapped or address.sixtofour
        return (
            is_public(str(inner)) if inner else address in GLOBAL_UNICAST and address.is_global and not address.teredo
        )
    return address.is_global and not address.is_multicast and address.packed[:3] != bytes([192, 0, 0])
