"""Several servers on one database."""

import pytest

from tests.support.catalogs import apply, refused, revision, selected, shape, version_name
from trainshape.client import NoTrainingConfiguration
from trainshape.manifest import starter_catalog

pytestmark = pytest.mark.slow


def test_replicas_start_together_and_never_answer_behind_a_write(spawn_server, new_database):
    arguments = ("--database", new_database(), "--starter")
    replicas = [spawn_server(*arguments, wait=False) for _ in range(3)]
    for replica in replicas:
        replica.wait_until_serving()
    clients = [replica.client(retries=0) for replica in replicas]

    assert sum(len(replica.logs("starter_applied")) for replica in replicas) == 1
    assert [revision(client) for client in clients] == [1, 1, 1]
    assert len(list(clients[0].list_versions())) == len(starter_catalog().shapes)

    for number in range(1, 13):
        writer = clients[number % 3]
        apply(writer, shape("a", trainer_image_tag=str(number)))
        assert {selected(client) for client in clients} == {version_name("a", number)}
        writer.revoke_versions(names=[version_name("a", number)], reason="a bad image")
        for client in clients:
            with refused("NO_TRAINING_CONFIGURATION", kind=NoTrainingConfiguration):
                selected(client)
