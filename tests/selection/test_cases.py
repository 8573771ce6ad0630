"""The tables in `cases/`, through a real server on each database."""

from pathlib import Path

import pytest
import yaml

from tests.support.catalogs import MODEL, apply, refused, shape, version_name
from tests.support.servers import LocalServer
from trainshape.client import FailedPrecondition, InvalidArgument, NoTrainingConfiguration

KINDS = {"NO_CAPACITY": FailedPrecondition}
TOPICS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(Path(__file__).with_name("cases").glob("*.yaml"))
}


def named(short):
    name, _, number = short.partition("@")
    return version_name(name, number or 1)


@pytest.fixture(scope="module")
def clients(loop, new_database):
    servers = {topic: LocalServer(loop, new_database()) for topic in TOPICS}
    clients = {topic: server.client() for topic, server in servers.items()}
    for topic, table in TOPICS.items():
        for batch in (table["shapes"], table.get("later", [])):
            shapes = [shape(**fields) for fields in batch]
            apply(clients[topic], *shapes, models=table.get("models", []))
        for name in table.get("revoke", []):
            clients[topic].revoke_versions(names=[named(name)])
    yield clients
    for server in servers.values():
        server.stop()


@pytest.mark.parametrize(
    ("topic", "name"), [(topic, name) for topic in TOPICS for name in TOPICS[topic]["cases"]]
)
def test_case(clients, topic, name):
    case, client = TOPICS[topic]["cases"][name], clients[topic]
    request = {"base_model": MODEL, **case["request"]}
    if "error" in case:
        with refused(case["error"], kind=KINDS.get(case["error"], InvalidArgument)):
            client.select_shape(**request)
    elif case["expect"] == "miss":
        with pytest.raises(NoTrainingConfiguration):
            client.select_shape(**request)
    else:
        answer = client.select_shape(**request)
        assert answer.version.name == named(case["expect"])
        assert answer.Match.Name(answer.match) == case.get("match", "EXACT")
        alternatives = [version.name for version in answer.alternatives]
        assert alternatives == [named(each) for each in case.get("alternatives", [])]
