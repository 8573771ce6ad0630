"""The address at which a job's nodes meet."""

import ipaddress
import re
from collections.abc import Collection

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.slots.syntax import is_hostname

# With the names that Debian and Red Hat put in /etc/hosts.
_LOOPBACK = re.compile(
    r"(.+\.)?localhost[46]?(\.localdomain[46]?)?\.?|ip6-(localhost|loopback)"
    r"|127(\.[0-9]+){1,3}|0\.0\.0\.0",
    re.IGNORECASE,
)


def is_address(text: str) -> bool:
    """Whether it is a hostname, or an IPv4 or IPv6 address."""
    if is_hostname(text):
        return True
    try:
        return not ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False


def first_host(hosts: Collection[str]) -> str:
    """The first of a job's hosts, if the others can reach it by that name."""
    first = next(iter(hosts))
    if _LOOPBACK.fullmatch(first):
        for other in hosts:
            if not _LOOPBACK.fullmatch(other):
                raise InvalidArgument(
                    Reason.INVALID_LAUNCH,
                    f"the first host is {quote(first)}, so {quote(other)} would wait for node 0 "
                    "on itself; use that host's real name, or give its address as master_addr",
                )
    return first
