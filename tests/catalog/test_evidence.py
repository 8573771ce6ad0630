"""Where an apply leaves a shape other than its file says, or replaces evidence, it says so."""

import pytest

from tests.support.catalogs import RUN, apply, selected, shape, shape_name, version_name
from trainshape.client import NoTrainingConfiguration

V1, V2 = version_name("a"), version_name("a", 2)
LATER = {"kind": "RUN", "uri": "https://example.com/runs/later"}
EDITED = {**RUN, "uri": "https://example.com/runs/edited"}


def uri(client):
    return client.get_version(name=V1).evidence.uri


def test_reverting_the_commit_that_added_evidence_says_how_to_withdraw_it(client):
    assert not apply(client, shape("a", evidence=None)).warnings
    apply(client, shape("a"))
    for dry_run in (True, False):
        response = apply(client, shape("a", evidence=None), dry_run=dry_run)
        (warning,) = response.warnings
        assert f"{V1} is still selected" in warning
        assert f"`trainshape revoke {V1}`" in warning
        assert not response.changes
    client.revoke_versions(names=[V1])
    with pytest.raises(NoTrainingConfiguration):
        selected(client)


def test_so_does_reverting_one_that_also_changed_the_snapshot(client):
    apply(client, shape("a", evidence=None))
    apply(client, shape("a", node_count=2))
    (warning,) = apply(client, shape("a", evidence=None)).warnings
    assert f"`trainshape revoke {V2}`" in warning


def test_a_new_draft_beside_a_validated_version_needs_no_warning(client):
    apply(client, shape("a"))
    for _ in range(2):
        assert not apply(client, shape("a", evidence=None, node_count=2)).warnings


def test_reverting_the_commit_that_made_a_shape_public_says_that_it_still_is(client):
    assert not apply(client, shape("a", public=None)).warnings
    apply(client, shape("a", public=True))
    (warning,) = apply(client, shape("a", public=None)).warnings
    assert warning.startswith(f"{shape_name('a')} stays public")


def test_an_unchanged_file_keeps_evidence_that_was_recorded_since(client):
    apply(client, shape("a"))
    client.validate_version(name=V1, evidence=LATER)
    for _ in range(2):
        response = apply(client, shape("a"))
        (warning,) = response.warnings
        assert f"'{LATER['uri']}', is newer than the file's and is kept" in warning
        assert (response.changes, uri(client)) == ([], LATER["uri"])
    assert not apply(client, shape("a", evidence=LATER)).warnings
    client.validate_version(name=V1, evidence=RUN)
    assert not apply(client, shape("a")).warnings


@pytest.mark.parametrize("away", [shape("a", node_count=2), shape("b")], ids=["edit", "prune"])
def test_so_does_a_file_that_brings_the_version_back(client, away):
    apply(client, shape("a"))
    client.validate_version(name=V1, evidence=LATER)
    apply(client, away, prune=True)
    assert "is kept" in apply(client, shape("a"), prune=True).warnings[0]
    assert (selected(client), uri(client)) == (V1, LATER["uri"])


def test_new_evidence_in_the_file_replaces_recorded_evidence_and_names_it(client):
    apply(client, shape("a"))
    client.validate_version(name=V1, evidence=LATER)
    (warning,) = apply(client, shape("a", evidence=EDITED)).warnings
    assert f"'{LATER['uri']}', is replaced" in warning
    assert uri(client) == EDITED["uri"]


def test_a_file_may_edit_and_revert_its_own_evidence(client):
    for evidence in (RUN, EDITED, RUN):
        assert not apply(client, shape("a", evidence=evidence)).warnings
        assert uri(client) == evidence["uri"]
