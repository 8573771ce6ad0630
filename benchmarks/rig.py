"""Real servers and databases for benchmarks, and what a load costs them."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workloads
from benchmarks.driver import Driver, Tally
from tests.support.postgres import Postgres, find_binaries
from tests.support.servers import ServerProcess

DATABASES = ("SQLite", "PostgreSQL")
SECONDS = 1.5
ROUNDS = 5


class Peer(NamedTuple):
    target: str
    process: subprocess.Popen


class Rig(ExitStack):
    """Everything that it starts is on loopback, and ends with its block."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        self._postgres = None

    def database(self, kind: str) -> str:
        if kind == "SQLite":
            return f"sqlite:///{self.folder}/{next(self._numbers)}.db"
        if not find_binaries():
            sys.exit("This benchmark needs PostgreSQL (on Debian: apt-get install postgresql).")
        self._postgres = self._postgres or self.enter_context(Postgres(durable=True))
        return self._postgres.new_database()

    def server(
        self, database: str, *arguments: object, shapes: int = 0, **options
    ) -> ServerProcess:
        log = self.folder / f"{next(self._numbers)}.log"
        server = ServerProcess(log, "--database", database, *arguments, **options)
        server.database = database
        self.callback(server.stop)
        if shapes:
            server.client().apply_catalog(catalog=workloads.catalog(shapes))
        return server

    def cold_rate(self, database: str, requests: Iterator[bytes], **options) -> float:
        """Calls a CPU second of a new server, which has served only misses for an unknown model."""
        server = self.server(database, **options)
        load(server, workloads.unknown_model(), 0.3)
        try:
            return calls_a_cpu_second(server, requests)
        finally:
            server.stop()

    def filled(self, kind: str, shapes: int, **options) -> str:
        """A database with so many shapes, and no server."""
        server = self.server(self.database(kind), shapes=shapes, **options)
        server.stop()
        return server.database

    def peer(self, kind: str, argument: object) -> Peer:
        command = [sys.executable, "-m", "benchmarks.peer_servers", kind, str(argument)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, **pipes))
        return Peer(f"127.0.0.1:{int(process.stdout.readline())}", process)

    def bare_like(self, server: ServerProcess, requests: Iterator[bytes]) -> Peer:
        """The bare server, with answers as long as `server`'s are on average."""
        tally = load(server, requests, 0.5)
        return self.peer("bare", tally.response_bytes // tally.calls - 5)


def cpu_used(server) -> float:
    process = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def counted(server, method: str = "SelectShape") -> Counter:
    """A method's calls by their code, from a server that has `--metrics-listen`."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.started['metrics_address']}/metrics", timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    return Counter(
        {
            sample.labels["code"]: int(sample.value)
            for family in families
            for sample in family.samples
            if sample.name == "trainshape_calls_total" and sample.labels["method"] == method
        }
    )


def megabytes(server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def load(server, requests: Iterator[bytes], seconds: float = SECONDS, headers=None) -> Tally:
    with Driver(server.target, headers) as driver:
        return driver.closed_loop(requests, seconds)


def calls_a_cpu_second(server, requests, seconds=SECONDS, *, hits=True, headers=None) -> float:
    before = cpu_used(server)
    tally = load(server, requests, seconds, headers)
    spent = cpu_used(server) - before
    if tally.failure_latencies if hits else tally.latencies:
        raise AssertionError(f"calls did not all {'hit' if hits else 'miss'}")
    return tally.calls / spent


@contextmanager
def meanwhile(work: Callable[[], object], interval: float = 0) -> Iterator[None]:
    """Start `work` every `interval` seconds while the block runs. Raises what it raises."""
    done = threading.Event()

    def repeat() -> None:
        for due in itertools.count(time.monotonic(), interval):
            if done.wait(max(due - time.monotonic(), 0)):
                return
            work()

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
            repeating.result()


def in_turns(*measures: Callable[[], float], rounds: int = ROUNDS) -> list[list[float]]:
    """Each measure's figures, taken in turns so that a busy moment weighs on all alike."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [list(figures) for figures in zip(*taken, strict=True)]


def median_ratio(figures: list[float], base: list[float]) -> float:
    return statistics.median(each / other for each, other in zip(figures, base, strict=True))


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
