"""What Marin's two web servers share: the socket, the names that they answer to, and uvicorn's settings."""

import ipaddress
import socket
from collections.abc import Iterable, Sequence
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from marin.errors import MarinError

_LOOPBACK_NAMES = ["localhost", "127.0.0.1", "[::1]"]


def listen(host: str, ports: Sequence[int]) -> socket.socket:
    """A socket on the first of the ports that is free."""
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a short write waits for the next
            return listener
        except (OSError, OverflowError) as error:
            problem = getattr(error, "strerror", None) or error
    raise MarinError(f"Cannot listen on {host}, port {ports[-1]}: {problem}. Choose another --port or --host.")


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://{'localhost' if ipaddress.ip_address(address).is_unspecified else _as_in_url(address)}:{port}"


def host_names(hosts: Iterable[str]) -> list[str]:
    """Loopback's names and `hosts`, as a Host header spells them, without a port.

    A server refuses any other name, since a web page can point a name of its own at this machine.
    """
    return [*_LOOPBACK_NAMES, *(_as_in_url(host).lower() for host in hosts)]


def _as_in_url(host: str) -> str:
    return f"[{host}]" if host.count(":") > 1 else host.partition(":")[0]


def server_config(app: ASGIApp) -> uvicorn.Config:
    # An idle connection outlasts the clients' own limits. Otherwise one may reuse it just as the server closes it.
    timeouts: dict[str, Any] = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": 2}
    return uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", **timeouts)
