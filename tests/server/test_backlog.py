"""The queue inside gRPC is measured, and only its excess is refused."""

import itertools
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.driver import Driver
from tests.support.catalogs import MODEL, apply, selected, shape, version_name
from trainshape.server.admission import backlog
from trainshape.v1.selection_pb2 import SelectShapeRequest

REQUEST = SelectShapeRequest(base_model=MODEL).SerializeToString()


def refusals(server):
    return server.metric("trainshape_calls_total", method="SelectShape", code="RESOURCE_EXHAUSTED")


def test_open_streams_are_no_backlog(start_server, monkeypatch):
    monkeypatch.setattr(backlog, "_CALLS_BETWEEN_SAMPLES", 0)
    monkeypatch.setattr(backlog, "_WINDOW_TICKS", None)
    server = start_server(max_pending=4)
    client = server.client(retries=0)
    apply(client, shape("a"))
    with grpc.insecure_channel(server.target) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        streams = [health.Watch(health_pb2.HealthCheckRequest()) for _ in range(10)]
        streams += [client.watch_catalog() for _ in range(10)]
        for stream in streams:
            next(stream)
        assert {selected(client) for _ in range(20)} == {version_name("a")}


@pytest.mark.slow
def test_a_flood_past_every_bound_is_shed_and_leaves_no_trace(start_server):
    server = start_server(max_pending=32)
    apply(server.client(), shape("a"))
    with Driver(server.target) as driver:
        flood = driver.closed_loop(itertools.repeat(REQUEST, 6000), 60, callers=6000)
        refused = refusals(server)
        assert flood.calls == 6000
        assert len(flood.failure_latencies) > refused > 0, "both Python and the core refuse calls"
        # channelz never sees the dropped calls end. They must not count for long.
        time.sleep(3 * backlog._TICK_SECONDS * backlog._WINDOW_TICKS)
        calm = driver.closed_loop(itertools.repeat(REQUEST, 600), 60, callers=8)
    assert (len(calm.latencies), calm.failure_latencies) == (600, [])
