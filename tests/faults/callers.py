"""Threads that write, read and watch on every replica at once, and record a history."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.faults import history as h
from tests.faults.recorder import read_back, read_revision, record
from tests.support.servers import eventually
from trainshape.client import Client, InvalidArgument

_WRITERS_A_REPLICA = 2
_TIMEOUT_SECONDS = 30
_REVISIONS_A_GROUP = 25


class Callers:
    """They run while the block does. `history` is complete after it."""

    def __init__(self, targets, seed, readers=0, pause=0):
        """Each replica gets two writers, which read too, and this many `readers`.

        Writers rest for `pause` seconds on average, which leaves time for the cheaper reads.
        """
        self.history = h.History(watches=[[] for _ in targets])
        self.answered = 0
        """About how many calls have not failed; never more."""
        self._seed = seed
        self._readers = readers
        self._pause = pause
        self._clients = [Client(target, retries=0) for target in targets]
        self._acknowledged = Counter()
        self._newest = 0
        self._tags = map(str, itertools.count())
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(len(targets) * (_WRITERS_A_REPLICA + readers + 1))

    def __enter__(self):
        replicas, start = range(len(self._clients)), self._threads.submit
        self._watchers = [start(self._watch, replica) for replica in replicas]
        loops = [self._write] * _WRITERS_A_REPLICA + [self._read] * self._readers
        self._callers = [
            start(loop, replica, random.Random(f"{self._seed}/{replica}/{number}"))
            for replica in replicas
            for number, loop in enumerate(loops)
        ]
        return self

    def __exit__(self, failed, *_details):
        self._stopping.set()
        try:
            if not failed:
                self._finish()
        finally:
            for client in self._clients:
                client.close()
            self._threads.shutdown()

    def wait_for_writes(self, count):
        """Until every replica has acknowledged this many more."""
        wanted = {each: self._acknowledged[each] + count for each in range(len(self._clients))}

        def done():
            self._raise_what_ended_a_thread()
            return all(self._acknowledged[each] >= least for each, least in wanted.items())

        eventually(done, 90)

    def _finish(self):
        for caller in self._callers:
            caller.result()
        # A write whose caller gave up may still be committing. These queue behind any such.
        for client in self._clients:
            last = self._call(client, h.Apply(0, next(self._tags)))
            assert last.outcome == h.OK, last
        read_back(self._clients[0], self.history)
        # A watch that never catches up is for the checker to report.
        with suppress(AssertionError):
            eventually(lambda: all(self.history.log[-1] in each for each in self.history.watches))
        for watcher in self._watchers:
            if watcher.done():
                watcher.result()

    def _raise_what_ended_a_thread(self):
        for thread in (*self._callers, *self._watchers):
            if thread.done():
                thread.result()

    def _write(self, replica, rng):
        own, other = self._clients[replica], self._clients[replica - 1]
        while not self._stopping.is_set():
            # Two groups at a time: writers collide, and no shape's list of versions grows long.
            group = self._newest // _REVISIONS_A_GROUP + rng.randrange(2)
            index = rng.randrange(h.GROUP_SIZE)
            # Some callers give up at about the moment when their write commits.
            timeout = rng.uniform(0.002, 0.05) if rng.random() < 0.1 else _TIMEOUT_SECONDS
            call = self._call(own, self._some_write(rng, group, index), timeout)
            if call.outcome == h.OK:
                self._acknowledged[replica] += 1
            select = h.Select(group, index)
            self._call(other, select if rng.random() < 0.7 else h.ListLatest(group))
            # Writes sent to a server known to be down would each be one more in doubt, and
            # give the checker more ways to excuse a revision.
            while self._call(own, select).outcome in h.FAILURES and not self._stopping.is_set():
                time.sleep(0.05)
            # A report may be sent again, and is still stored once.
            if isinstance(call.request, h.Report) and rng.random() < 0.3:
                self._call(other, call.request)
            time.sleep(rng.uniform(0, 2 * self._pause))

    def _read(self, replica, rng):
        """Groups that are being written, and earlier ones, whose rows a cache may have kept."""
        while not self._stopping.is_set():
            group = max(0, self._newest // _REVISIONS_A_GROUP + rng.randint(-4, 0))
            select = h.Select(group, rng.randrange(h.GROUP_SIZE))
            if self._call(self._clients[replica], select).outcome in h.FAILURES:
                time.sleep(0.05)

    def _some_write(self, rng, group, index):
        tag, version = next(self._tags), h.Version(group, index, rng.randint(1, 6))
        # A run validates even numbers, and `Validate` odd ones: it would replace a run's evidence.
        even = version._replace(number=version.number + version.number % 2)
        return rng.choice(
            [
                h.Apply(group, tag),
                h.Apply(group, tag, expected_revision=self._newest),
                h.Create(group, index, tag),
                h.Validate(even._replace(number=even.number - 1)),
                h.Revoke(version),
                h.Report(even, tag, succeeded=True, update_catalog=rng.random() < 0.7),
                h.Report(version, tag, succeeded=False, update_catalog=rng.random() < 0.5),
            ]
        )

    def _call(self, client, request, timeout=_TIMEOUT_SECONDS):
        call = record(client, request, timeout)
        self.history.calls.append(call)
        self.answered += call.outcome not in h.FAILURES
        self._newest = max(self._newest, call.revision or 0)
        return call

    def _watch(self, replica):
        messages = self.history.watches[replica]
        # A watch that is told of lost revisions ends, and the checker reports its gap.
        with suppress(InvalidArgument):
            for message in self._clients[replica].watch_catalog():
                messages.append(read_revision(message.revision, message.events))
