import random

import pytest

from tests.support.catalogs import H200, MODEL, apply, refused, shape, shape_name, version_name
from tests.support.random_catalogs import fill, random_request
from trainshape.client import NoTrainingConfiguration


def explain(client, revision=None, **job):
    return client.explain_selection(request={"base_model": MODEL, **job}, revision=revision)


def test_candidates_show_what_each_fails_those_that_fit_first(server, client):
    apply(
        client,
        shape("draft", evidence=None),
        shape("short", max_supported_context_length=512, accelerator_type="H200"),
        shape("large", node_count=2),
        shape("small"),
        shape("unrelated", base_model="other"),
    )
    explanation = explain(client, max_seq_len=1024, accelerator_type="H100")
    assert explanation.selection.version.name == version_name("small")
    assert [(each.name, each.failed) for each in explanation.candidates] == [
        (version_name("small"), []),
        (version_name("large"), []),
        (version_name("draft"), ["state"]),
        (version_name("short"), ["accelerator_type", "max_seq_len"]),
    ]
    assert not explanation.hints


def test_hints_relax_one_constraint_as_little_as_possible(server, client):
    apply(
        client,
        shape("short", max_supported_context_length=16384),
        shape("less-short", max_supported_context_length=32768),
        shape("h200", accelerator_type="H200", max_supported_context_length=65536),
        shape("three", node_count=3, max_supported_context_length=65536),
        shape("four", node_count=4, max_supported_context_length=65536),
        shape("rival/secret", public=False, max_supported_context_length=65536),
    )
    explanation = explain(client, max_seq_len=40000, accelerator_type="H100", max_node_count=1)
    assert not explanation.HasField("selection")
    assert [hint.description for hint in explanation.hints] == [
        "fits up to 32,768 tokens",
        f"available on {H200}",
        "fits on 3 nodes",
    ]
    assert not server.logs("shape_selection_failed"), "an explanation is not a job's miss"
    assert not list(client.list_demand())


def test_a_revoked_pin_is_named_first_and_its_successor_hinted(client):
    apply(client, shape("a"), shape("b"))
    apply(client, shape("a", node_count=2))
    client.revoke_versions(names=[version_name("a")])
    explanation = explain(client, training_shape=version_name("a"))
    assert (explanation.candidates[0].name, explanation.candidates[0].failed) == (
        version_name("a"),
        ["state"],
    )
    assert [hint.request.training_shape for hint in explanation.hints] == [shape_name("a")]


def test_an_earlier_revision_answers_as_it_did_then(client):
    tuned = {"base_model": "tuned", "derived_from": MODEL}
    steps = [
        (lambda: apply(client, shape("a")), ""),
        (lambda: apply(client, models=[tuned]), version_name("a")),
        (lambda: apply(client, shape("a", node_count=2)), version_name("a", 2)),
        (lambda: apply(client, shape("a", node_count=2, public=False)), ""),
        (lambda: apply(client, shape("a")), version_name("a")),
        (lambda: client.revoke_versions(names=[version_name("a")]), version_name("a", 2)),
        (lambda: apply(client, models=[{"base_model": "tuned"}]), ""),
    ]
    for step, _ in steps:
        step()
    answers = [
        explain(client, revision, base_model="tuned").selection.version.name
        for revision in range(len(steps) + 1)
    ]
    assert answers == ["", *(expected for _, expected in steps)]
    for revision in (-1, len(steps) + 1):
        with refused("UNKNOWN_REVISION"):
            explain(client, revision)


@pytest.mark.slow
def test_on_random_requests_it_agrees_with_selection_and_every_hint_succeeds(client):
    rng = random.Random(7)
    fill(client, rng)
    hints = 0
    for _ in range(200):
        request = random_request(rng)
        explanation = client.explain_selection(request=request)
        if explanation.HasField("selection"):
            assert client.select_shape(**request).version == explanation.selection.version
            continue
        with pytest.raises(NoTrainingConfiguration):
            client.select_shape(**request)
        assert all(candidate.failed for candidate in explanation.candidates)
        for hint in explanation.hints:
            hints += 1
            assert hint.request.account == request["account"]
            assert client.select_shape(hint.request).version.validated
    assert hints > 30
