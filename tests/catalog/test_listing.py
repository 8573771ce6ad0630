"""Lists, their order and their pages; coverage; events and the watch."""

from itertools import islice

import pytest

from tests.support.catalogs import H100, H200, MODEL, apply, refused, shape, version_name
from trainshape.v1 import resources_pb2 as resources
from trainshape.v1.catalog_pb2 import ListModelsRequest, ListVersionsRequest


def names(versions):
    return [version.name for version in versions]


def test_parent_limits_a_listing_to_an_account_or_a_shape(client):
    apply(client, *map(shape, ["a/x", "a/x-y", "a/yx", "a-b/x", "a0/z"]))
    for parent, expected in {
        "accounts/a/trainingShapes/x": ["a/x"],
        "accounts/a/trainingShapes/-": ["a/x-y", "a/x", "a/yx"],
        "accounts/-/trainingShapes/x": ["a-b/x", "a/x"],
        "accounts/-/trainingShapes/-": ["a-b/x", "a/x-y", "a/x", "a/yx", "a0/z"],
    }.items():
        assert names(client.list_versions(parent=parent)) == list(map(version_name, expected))


@pytest.mark.parametrize("order_by", ["", "name desc", "create_time", "create_time desc"])
def test_pages_under_writes_repeat_nothing_and_skip_nothing(client, order_by):
    for batch in ("mzb", "kay", "cx"):
        apply(client, *map(shape, batch))
    expected = list(map(version_name, "bmzakycx" if "time" in order_by else "abckmxyz"))
    seen = []
    for number, version in enumerate(client.list_versions(order_by=order_by, page_size=2)):
        seen.append(version.name)
        if number < 8:
            apply(client, shape(f"{'al'[number % 2]}{number}"), shape("m", public=number % 2 == 0))
    assert len(set(seen)) == len(seen)
    kept = [name for name in seen if name in expected]
    assert kept == (expected[::-1] if "desc" in order_by else expected)


def test_pages_hold_200_by_default_and_1000_at_most(client):
    apply(client, *(shape(f"s{number}") for number in range(1001)))
    for size, expected in {0: [200] * 5 + [1], 5000: [1000, 1]}.items():
        pages = client.pages(ListVersionsRequest(page_size=size))
        assert [len(page.training_shape_versions) for page in pages] == expected


def test_a_page_token_belongs_to_its_query(client):
    apply(client, shape("a"), shape("b"), models=[{"base_model": name} for name in "baé"])
    token = next(client.pages(ListVersionsRequest(page_size=1))).next_page_token
    assert names(client.list_versions(page_token=token, page_size=9)) == [version_name("b")]
    for other in [
        ListVersionsRequest(page_token=token, filter="public=true"),
        ListVersionsRequest(page_token=token, order_by="name desc"),
        ListVersionsRequest(page_token=token, parent="accounts/acme/trainingShapes/-"),
        ListVersionsRequest(page_token=token[:-8]),
        ListVersionsRequest(page_token="é\0"),
        ListModelsRequest(page_token=token),
    ]:
        with refused("INVALID_PAGE_TOKEN"):
            next(client.pages(other))
    assert [model.base_model for model in client.list_models(page_size=1)] == ["a", "b", "é"]


def test_coverage_is_what_the_account_could_select(client):
    apply(client, shape("superseded", max_supported_context_length=99999))
    apply(
        client,
        shape("superseded"),
        shape("long", max_supported_context_length=8192),
        shape("draft", evidence=None, accelerator_type="B200"),
        shape("private", public=False, accelerator_type="H200", trainer_mode="LORA_TRAINER"),
    )

    def cells(account):
        return [
            (cell.base_model, cell.accelerator_type, cell.trainer_mode, cell.max_context_length)
            for cell in client.get_coverage(account=account).cells
        ]

    public = (MODEL, H100, resources.POLICY_TRAINER, 8192)
    assert cells("") == cells("rival") == [public]
    assert cells("acme") == [public, (MODEL, H200, resources.LORA_TRAINER, 4096)]


def test_a_watch_gives_one_message_a_revision_and_list_events_gives_the_rest(client):
    apply(client, shape("first"))
    apply(client, *(shape(f"s{number}") for number in range(501)))
    watch = client.watch_catalog(after_revision=0, timeout=60)
    first, large = islice(watch, 2)
    assert (first.revision, first.event_count, first.events[0].actor) == (1, 2, "anonymous")
    assert (large.revision, len(large.events), large.event_count) == (2, 1000, 1002)
    listed = list(client.list_events(after_revision=1, page_size=333))
    assert (len(listed), listed[:1000]) == (1002, large.events)
    apply(client, shape("unseen"), dry_run=True)
    client.revoke_versions(names=[version_name("first")])
    live = next(watch)
    assert (live.revision, names(live.events)) == (3, [version_name("first")])


def test_a_watch_ahead_of_the_catalog_is_refused_rather_than_left_waiting(client):
    with refused("UNKNOWN_REVISION"):
        next(client.watch_catalog(after_revision=1))


def test_a_clock_that_runs_backwards_makes_no_revision_look_older(start_server):
    times = iter(range(10**15, 0, -(10**9)))
    client = start_server(clock=lambda: next(times)).client()
    for name in "ba":
        apply(client, shape(name))
    assert names(client.list_versions(order_by="create_time")) == list(map(version_name, "ba"))
