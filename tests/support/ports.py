"""Ports that stay free while tests run in parallel."""

import itertools
import os
import socket

# Below the range that the kernel gives to outgoing connections and to port 0. So a server that a
# test restarts finds its port still free.
_PORTS = range(10_000, 30_000)
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN = _PORTS[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
# Two runs on one machine start at different places.
_candidates = itertools.islice(itertools.cycle(_OWN), os.getpid() * 97 % len(_OWN), None)


def free_port():
    for port in itertools.islice(_candidates, len(_OWN)):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("no port is free")
