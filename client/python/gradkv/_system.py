"""The system libraries that gradkv needs. The wheel's build reads this file too."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Library(NamedTuple):
    name: str
    header: str
    link: str  # what follows -l; "" if it is all in the header
    build_package: str  # Debian's
    run_package: str


LIBRARIES = [
    Library("libevent", "event2/event.h", "event_core", "libevent-dev", "libevent-core-2.1-7"),
    Library("libevent", "event2/http.h", "event_extra", "libevent-dev", "libevent-extra-2.1-7"),
    Library(
        "libevent",
        "event2/bufferevent_ssl.h",
        "event_openssl",
        "libevent-dev",
        "libevent-openssl-2.1-7",
    ),
    Library("OpenSSL", "openssl/ssl.h", "ssl", "libssl-dev", "libssl3"),
    Library("OpenSSL", "openssl/crypto.h", "crypto", "libssl-dev", "libssl3"),
    Library("zstd", "zstd.h", "zstd", "libzstd-dev", "libzstd1"),
    Library("xxHash", "xxhash.h", "", "libxxhash-dev", ""),
    Library("inih", "ini.h", "inih", "libinih-dev", "libinih1"),
    Library("Jansson", "jansson.h", "jansson", "libjansson-dev", "libjansson4"),
    Library("libzip", "zip.h", "zip", "libzip-dev", "libzip4"),
]


def remedy(loader_message: str) -> str:
    """What to add to a message of the dynamic loader; "" if it names none of the libraries."""
    for library in LIBRARIES:
        if library.link and any(f"lib{library.link}{end}" in loader_message for end in ".-"):
            return (
                f"\ngradkv needs the system library {library.name}. "
                f"On Debian or Ubuntu: apt install {library.run_package}"
            )
    return ""


@contextlib.contextmanager
def naming_missing_libraries() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if advice := remedy(str(error)):
            raise ImportError(f"{error}{advice}", name=error.name, path=error.path) from None
        raise
