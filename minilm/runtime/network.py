"""Gloo listens at its host name's address. On Debian and Ubuntu that is a loopback, which other nodes cannot reach."""

import os
import socket
from ipaddress import ip_address

import psutil
from torch.distributed import Store


def _address_of(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError:  # gloo takes the loopback then, too
        return "127.0.0.1"


def keep_gloo_off_loopback(store: Store, is_last_rank: bool) -> None:
    """Make gloo use the network interface that leads to the first node. Every rank must call this."""
    if is_last_rank:  # the first node may see itself at a loopback address too
        store.set("master", _address_of(os.environ["MASTER_ADDR"]))
    if "GLOO_SOCKET_IFNAME" in os.environ or not ip_address(_address_of(socket.gethostname())).is_loopback:
        return
    master = store.get("master").decode()
    if ip_address(master).is_loopback:  # all ranks are on this node
        return
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # sends nothing, but chooses a route
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
