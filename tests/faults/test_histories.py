"""Callers race on two replicas through faults, and their history keeps every promise."""

import pytest

from tests.faults.callers import Callers
from tests.faults.checker import broken_promises
from tests.faults.cluster import Cluster
from tests.faults.history import FAILURES, OK, ListLatest, Report, Select
from tests.faults.replicated import replicated

pytestmark = pytest.mark.slow


def test_on_sqlite(tmp_path):
    cluster = Cluster(tmp_path)
    run_through(cluster, [cluster.kill_one, cluster.terminate_one, cluster.kill_all])


def test_on_postgresql(tmp_path, pgbouncer_installed):
    """Freezes are left to test_outages.py, and the other faults of servers to SQLite."""
    with replicated() as postgres:
        cluster = Cluster(tmp_path, postgres)
        faults = cluster.kill_one, cluster.crash_database, cluster.crash_pooler, cluster.fail_over
        run_through(cluster, faults)


def run_through(cluster, faults):
    with cluster, Callers(cluster.targets, seed=0) as callers:
        callers.wait_for_writes(15)
        for fault in faults:
            fault()
            callers.wait_for_writes(10)
    history = callers.history
    history.logged = cluster.logged

    broken = broken_promises(history)
    assert broken == {}
    assert any(call.is_write and call.outcome in FAILURES for call in history.calls)
    assert {Select, ListLatest, Report} < {
        type(call.request) for call in history.calls if call.outcome == OK
    }
    assert history.runs
    assert history.logged["server_started"] > len(cluster.targets)
