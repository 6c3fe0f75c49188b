"""Loaded into each Python client to block connections to other hosts that no setting disables."""

import ipaddress
import sys


def is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def block_remote_hosts(event, arguments):
    """Raise `PermissionError` if the audit `event` resolves or contacts a host other than loopback."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_loopback(host.decode() if isinstance(host, bytes) else host):
        raise PermissionError(f"The compatibility suite blocks connections to {host}.")


if __name__ == "sitecustomize":
    sys.addaudithook(block_remote_hosts)
