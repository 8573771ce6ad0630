"""What each release stored opens whole in this one."""

import gzip
import json
import subprocess

import pytest
from google.protobuf.json_format import MessageToDict

from tests.store.released_catalog import NOW, RELEASED, answers
from tests.support.catalogs import apply, shape, version_name
from trainshape.manifest import dump, load

RELEASES = sorted(RELEASED.iterdir())


def holds(found, recorded):
    """Whether `found` has all that was recorded. Later releases may add fields."""
    if isinstance(recorded, dict):
        return all(key in found and holds(found[key], value) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(holds, found, recorded))
    return found == recorded


def test_the_comparison_allows_only_new_fields():
    assert holds({"a": [{"b": 1, "new": 2}]}, {"a": [{"b": 1}]})
    assert not any(holds(found, {"a": [1]}) for found in ({}, {"a": []}, {"a": [2]}))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_database_answers_as_it_did_and_takes_writes(
    release, new_database, start_server, request, tmp_path
):
    url = new_database()
    if url.startswith("sqlite"):
        url = str(tmp_path / "released.db")
        (tmp_path / "released.db").write_bytes(
            gzip.decompress((release / "sqlite.db.gz").read_bytes())
        )
    else:
        psql = request.getfixturevalue("postgres").binaries / "psql"
        command = [psql, "-X", "-v", "ON_ERROR_STOP=1", "-f", release / "postgresql.sql", url]
        subprocess.run(command, check=True, capture_output=True)
    client = start_server(url, clock=lambda: NOW).client()
    recorded = json.loads((release / "answers.json").read_text(encoding="utf-8"))
    found = answers(client)
    for name, value in recorded.items():
        assert holds(found[name], value), name
    assert any(recorded["replays"])
    listed = {each.accelerator_type: set(each.aliases) for each in client.list_accelerators()}
    for each in recorded["accelerators"]:
        assert listed[each["acceleratorType"]] >= set(each.get("aliases", ()))

    # Digests have not moved, and the file's format still reads.
    assert not client.apply_catalog(catalog=load([release / "export.yaml"]).catalog).changes
    restored = apply(client, shape("gone/pruned", trainer_mode="LORA_TRAINER"))
    assert [MessageToDict(change) for change in restored.changes] == [
        {"action": "RESTORED", "name": version_name("gone/pruned")}
    ]
    client.select_shape(base_model="acme/base", lora_rank=8, ranking="SMALLEST_CONTEXT")
    counts = [each.count for each in client.list_demand()]
    assert counts == [2] + [1] * (len(recorded["demand"]) - 1)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_export_rebuilds_an_empty_database_and_is_written_as_it_was(release, client):
    client.apply_catalog(catalog=load(release / "export.yaml").catalog)
    assert dump(client.export_catalog()) == (release / "export.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_backup_is_restored_and_left_as_it_was(
    release, new_database, start_server, cli, tmp_path
):
    backup, url = tmp_path / "backup.db", new_database()
    backup.write_bytes(content := gzip.decompress((release / "sqlite.db.gz").read_bytes()))
    assert cli("copy", "--database", backup, "--to", url).status == 0
    assert backup.read_bytes() == content
    recorded = json.loads((release / "answers.json").read_text(encoding="utf-8"))
    assert holds(answers(start_server(url, clock=lambda: NOW).client()), recorded)
