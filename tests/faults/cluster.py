"""Two server processes on one database, and the faults that can be done to them."""

import itertools
import time

from tests.support.ports import free_port
from tests.support.servers import ServerProcess

_FREEZE_SECONDS = 4.5
"""Long enough for servers to give up on the calls that they had."""


class Cluster:
    """`postgres` is the server behind the URL `database`, unless that is SQLite."""

    def __init__(self, folder, database, postgres=None):
        self._logs = (folder / f"replica{number}.log" for number in itertools.count())
        self._database = database
        self._postgres = postgres
        self._turns = itertools.cycle([0, 1])
        self._replicas = {}
        self.targets = [f"127.0.0.1:{free_port()}" for _ in range(2)]

    def __enter__(self):
        self._start(0, 1)
        return self

    def __exit__(self, *_error):
        for replica in self._replicas.values():
            replica.kill()

    @property
    def faults(self):
        """Each one returns when all that it stopped is running again."""
        of_servers = [self.kill_one, self.terminate_one, self.kill_all]
        return of_servers + ([self.crash_database, self.freeze_database] if self._postgres else [])

    def kill_one(self):
        self._kill(next(self._turns))

    def kill_all(self):
        self._kill(0, 1)

    def terminate_one(self):
        index = next(self._turns)
        assert self._replicas[index].stop() == 0, self._replicas[index].log_text()
        self._start(index)

    def crash_database(self):
        self._postgres.stop()
        self._postgres.start()

    def freeze_database(self):
        with self._postgres.frozen():
            time.sleep(_FREEZE_SECONDS)

    def _kill(self, *indexes):
        for index in indexes:
            self._replicas[index].kill()
        self._start(*indexes)

    def _start(self, *indexes):
        """On the ports that they had, where their callers are waiting."""
        for index in indexes:
            self._replicas[index] = ServerProcess(
                next(self._logs),
                "--database",
                self._database,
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
