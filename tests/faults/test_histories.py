"""Callers race on two replicas through every fault, and their history keeps every promise."""

import pytest

from tests.faults.callers import Callers
from tests.faults.checker import broken_promises
from tests.faults.cluster import Cluster
from tests.faults.history import FAILURES, OK, ListLatest, Select

pytestmark = pytest.mark.slow


def test_on_sqlite(tmp_path):
    run_through_every_fault(Cluster(tmp_path, f"sqlite:///{tmp_path}/catalog.db"))


def test_on_postgresql(tmp_path, own_postgres):
    run_through_every_fault(Cluster(tmp_path, own_postgres.new_database(), own_postgres))


def run_through_every_fault(cluster):
    with cluster, Callers(cluster.targets, seed=0) as callers:
        callers.wait_for_writes(15)
        for fault in cluster.faults:
            fault()
            callers.wait_for_writes(10)
    history = callers.history

    broken = broken_promises(history)
    assert broken == {}
    assert any(call.is_write and call.outcome in FAILURES for call in history.calls)
    assert {Select, ListLatest} < {
        type(call.request) for call in history.calls if call.outcome == OK
    }
