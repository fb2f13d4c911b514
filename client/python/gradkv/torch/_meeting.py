"""How the ranks of a process group find each other, through PyTorch's own store."""

import contextlib
import dataclasses
import fcntl
import ipaddress
import json
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "127.0.0.1"
SIOCGIFADDR = 0x8915


@dataclasses.dataclass(frozen=True)
class Card:
    """What a rank tells the group's first. Its addresses are "" where it knows only loopback."""

    nonce: str
    machine: str
    toward_store: str
    store: str


@dataclasses.dataclass(frozen=True)
class Venue:
    root: str
    run_id: str
    one_host: bool


def _machine() -> str:
    """The same for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return socket.gethostname()


def _unless_loopback(address: str) -> str:
    return "" if ipaddress.ip_address(address).is_loopback else address


def _route_to(store: dist.Store) -> tuple[str, str]:
    """This rank's address on the way to the store, and the store's."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return "", ""
    try:
        found = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    except OSError:
        return "", ""
    for family, kind, _, _, address in found:
        # This only looks the route up, and sends nothing.
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return _unless_loopback(probe.getsockname()[0]), _unless_loopback(str(address[0]))
    return "", ""


def _first_interface() -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                if address := _unless_loopback(socket.inet_ntoa(answer[20:24])):
                    return address
    return LOOPBACK


def _own_address(own: Card, cards: list[Card]) -> str:
    """One that the others can reach. A rank that has the store on loopback is where they see it."""
    strangers = [card for card in cards if card.machine != own.machine]
    if not strangers:
        return LOOPBACK
    known = own.toward_store or next((card.store for card in strangers if card.store), "")
    return known or _first_interface()


@contextlib.contextmanager
def _reserved(host: str) -> Iterator[str]:
    """A free port, which stays bound so that only a listener who names it can have it."""
    version_6 = ":" in host
    with socket.socket(socket.AF_INET6 if version_6 else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        yield f"[{host}]:{port}" if version_6 else f"{host}:{port}"


@contextlib.contextmanager
def meet(store: dist.Store, rank: int, size: int) -> Iterator[Venue]:
    """Agrees on where rank 0 listens. That must begin within the block.

    A store outlives a group and a restart, so cards are deleted and answers have fresh keys.
    """
    own = Card(uuid.uuid4().hex, _machine(), *_route_to(store))
    if rank > 0:
        store.set(f"gradkv/card/{rank}", json.dumps(dataclasses.astuple(own)))
        yield Venue(*json.loads(store.get(f"gradkv/venue/{own.nonce}")))
        return

    cards = []
    for other in range(1, size):
        cards.append(Card(*json.loads(store.get(f"gradkv/card/{other}"))))
        store.delete_key(f"gradkv/card/{other}")
    with _reserved(_own_address(own, cards)) as root:
        one_host = all(card.machine == own.machine for card in cards)
        venue = Venue(root, f"torch-{own.nonce}", one_host)
        for card in cards:
            store.set(f"gradkv/venue/{card.nonce}", json.dumps(dataclasses.astuple(venue)))
        yield venue
