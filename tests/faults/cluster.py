"""Two server processes on one database, and the faults that can be done to them."""

import itertools
import time
from collections import Counter

import psutil

from tests.faults.probes import suspended, writes_held_up
from tests.support.ports import free_port
from tests.support.servers import ServerProcess

_FREEZE_SECONDS = 4.5
"""Long enough for servers to give up on the calls that they had."""
_PAUSE_SECONDS = 1


class Cluster:
    """On `Replicated` PostgreSQL, one replica goes through the pooler. Without it, on SQLite."""

    def __init__(self, folder, postgres=None):
        self._logs = (folder / f"replica{number}.log" for number in itertools.count())
        self._urls = postgres.urls if postgres else [f"sqlite:///{folder}/catalog.db"] * 2
        self._postgres = postgres
        self._turns = itertools.cycle([0, 1])
        self._replicas = {}
        self.targets = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        self.logged = Counter()
        """How often the servers that have ended logged each event."""

    def __enter__(self):
        self._start(0, 1)
        return self

    def __exit__(self, *_error):
        for index in list(self._replicas):
            self._end(index)

    @property
    def faults(self):
        """Each one returns when all that it stopped is running again."""
        of_servers = [self.kill_one, self.terminate_one, self.kill_all]
        of_servers += [self.pause_one, self.hold_up_writes]
        if not self._postgres:
            return of_servers
        of_database = [self.crash_database, self.freeze_database, self.fail_over]
        of_database.append(self.cut_connections)
        return [*of_servers, *of_database, self.crash_pooler, self.freeze_pooler]

    def kill_one(self):
        self._kill(next(self._turns))

    def kill_all(self):
        self._kill(0, 1)

    def terminate_one(self):
        index = next(self._turns)
        assert self._replicas[index].stop() == 0, self._replicas[index].log_text()
        self._kill(index)

    def pause_one(self):
        """It wakes with a cache that is several revisions old."""
        with suspended([psutil.Process(self._replicas[next(self._turns)].process.pid)]):
            time.sleep(_PAUSE_SECONDS)

    def hold_up_writes(self):
        with writes_held_up(
            self._postgres.primary.url("postgres") if self._postgres else self._urls[0]
        ):
            time.sleep(_PAUSE_SECONDS)

    def cut_connections(self):
        self._postgres.primary.ask(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def crash_database(self):
        self._postgres.primary.stop()
        self._postgres.primary.start()

    def freeze_database(self):
        with self._postgres.primary.frozen():
            time.sleep(_FREEZE_SECONDS)

    def fail_over(self):
        self._postgres.fail_over()

    def crash_pooler(self):
        self._postgres.pooler.stop()
        self._postgres.pooler.start()

    def freeze_pooler(self):
        with self._postgres.pooler.frozen():
            time.sleep(_FREEZE_SECONDS)

    def _kill(self, *indexes):
        for index in indexes:
            self._end(index)
        self._start(*indexes)

    def _end(self, index):
        replica = self._replicas.pop(index)
        replica.kill()
        self.logged.update(line["event"] for line in replica.logs())

    def _start(self, *indexes):
        """On the ports that they had, where their callers are waiting."""
        for index in indexes:
            self._replicas[index] = ServerProcess(
                next(self._logs),
                "--database",
                self._urls[index],
                listen=self.targets[index],
                wait=False,
            )
        try:
            for index in indexes:
                self._replicas[index].wait_until_serving()
                self.targets[index] = self._replicas[index].target
        except BaseException:
            self.__exit__()
            raise
