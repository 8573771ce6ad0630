"""The checker accepts what a correct server may do, and names the promise a wrong one broke."""

import pytest

from tests.faults.checker import PROMISES, broken_promises
from tests.faults.history import (
    GROUP_SIZE,
    MISS,
    Apply,
    Call,
    Create,
    Event,
    History,
    ListLatest,
    Report,
    Revision,
    Revoke,
    Select,
    Stored,
    Version,
)

FIRST = tuple(Version(0, index, 1) for index in range(GROUP_SIZE))
SECOND = tuple(Version(0, index, 2) for index in range(GROUP_SIZE))


def applied(versions):
    return tuple(Event(action, each) for each in versions for action in ("CREATED", "VALIDATED"))


@pytest.fixture
def history():
    """Two applies and a revocation. The second apply commits though its caller gets an error."""
    log = [
        Revision(1, applied(FIRST)),
        Revision(2, applied(SECOND)),
        Revision(3, (Event("REVOKED", SECOND[0]), Event("RESTORED", FIRST[0]))),
    ]
    stored = {each: Stored("a", "VALIDATED", latest=each == FIRST[0]) for each in FIRST}
    stored |= {each: Stored("b", "VALIDATED", latest=True) for each in SECOND}
    stored[SECOND[0]] = Stored("b", "REVOKED", latest=False)
    calls = [
        Call(Apply(0, "a"), 10, 19, revision=1),
        Call(Apply(0, "b"), 20, 29, "UNAVAILABLE"),
        Call(Select(0, 0), 30, 39, revision=2, versions=(SECOND[0],)),
        Call(Revoke(SECOND[0]), 40, 49, revision=3),
    ]
    return History(calls, [list(log)], log, stored, revision=3)


ALLOWED = {
    "a failed write that never happened": Call(Apply(0, "c"), 15, 16, "DEADLINE_EXCEEDED"),
    "a miss that raced with the first write": Call(Select(0, 0), 18, 25, MISS),
    "an old answer that raced with a write": Call(Select(0, 0), 48, 55, "OK", 2, (SECOND[0],)),
    "a new answer before its write returned": Call(Select(0, 0), 41, 42, "OK", 3, (FIRST[0],)),
    "a write with nothing to do": Call(Revoke(SECOND[0]), 41, 55, revision=3),
    "a write that lost its race": Call(Apply(0, "c", 2), 41, 55, "REVISION_MISMATCH"),
}
FORBIDDEN = {
    "lost write": ("no lost write", Call(Create(0, 0, "c"), 50, 59, revision=4)),
    "two writes, one revision": ("no lost write", Call(Apply(0, "c"), 41, 48, revision=3)),
    "read behind a write": ("no stale read", Call(Select(0, 0), 50, 59, "OK", 2, (SECOND[0],))),
    "read behind a read": ("no stale read", Call(Select(0, 0), 40, 41, "OK", 1, (FIRST[0],))),
    "revoked version": ("no wrong answer", Call(Select(0, 0), 50, 59, "OK", 3, (SECOND[0],))),
    "half an apply seen": ("no wrong answer", Call(ListLatest(0), 11, 12, "OK", 1, FIRST[:2])),
    "false miss": ("no false refusal", Call(Select(0, 0), 20, 21, MISS)),
    "false mismatch": ("no false refusal", Call(Apply(0, "c", 2), 39.1, 39.9, "REVISION_MISMATCH")),
    "lost run": ("no lost run", Call(Report(FIRST[0], "r", True, False), 50, 59, revision=3)),
    "internal error": ("no strange error", Call(Select(0, 0), 50, 59, "INTERNAL")),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_accepts(history, name):
    history.calls.append(ALLOWED[name])
    assert broken_promises(history) == {}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_rejects_a_call(history, name):
    promise, call = FORBIDDEN[name]
    history.calls.append(call)
    assert list(broken_promises(history)) == [promise]


def forget_the_last_write(history):
    history.revision = 2
    del history.log[2], history.watches[0][2]
    history.stored[FIRST[0]] = Stored("a", "VALIDATED", latest=False)
    history.stored[SECOND[0]] = Stored("b", "VALIDATED", latest=True)


def keep_half_an_apply(history):
    history.log[1] = history.watches[0][1] = Revision(2, applied(SECOND[:-1]))
    del history.stored[SECOND[-1]]
    history.stored[FIRST[-1]] = Stored("a", "VALIDATED", latest=True)


def keep_a_version_without_its_event(history):
    history.stored[Version(0, 0, 3)] = Stored("c", "DRAFT", latest=False)


def commit_a_refused_write(history):
    history.calls[1] = Call(Apply(0, "b", 0), 20, 29, "REVISION_MISMATCH")


def skip_a_revision(history):
    history.log[2] = history.watches[0][2] = history.log[2]._replace(revision=4)
    history.calls[3] = history.calls[3]._replace(revision=4)
    history.revision = 4


def keep_two_latest(history):
    history.stored[FIRST[1]] = Stored("a", "VALIDATED", latest=True)


def repeat_a_message(history):
    history.watches[0].insert(1, history.log[1])


def swap_two_messages(history):
    history.watches[0][:2] = history.log[1], history.log[0]


def drop_a_message(history):
    del history.watches[0][1]


def end_a_watch_early(history):
    del history.watches[0][-1]


def drop_an_event_from_a_message(history):
    history.watches[0][0] = Revision(1, applied(FIRST)[1:])


def revoke_by_a_run(history):
    history.calls[3] = Call(Report(SECOND[0], "r", False, True), 40, 49, "UNAVAILABLE")
    history.runs.append(history.calls[3].request.run)


def test_accepts_a_report_that_committed_in_doubt_and_was_sent_again(history):
    revoke_by_a_run(history)
    history.calls.append(Call(history.calls[3].request, 50, 59, revision=3))
    assert broken_promises(history) == {}


def keep_a_runs_change_without_the_run(history):
    revoke_by_a_run(history)
    history.runs.clear()


def keep_a_run_without_its_change(history):
    history.calls.append(Call(Report(SECOND[1], "r", False, True), 50, 59, "UNAVAILABLE"))
    history.runs.append(history.calls[-1].request.run)


def keep_a_run_twice(history):
    revoke_by_a_run(history)
    history.runs *= 2


def keep_a_refused_run(history):
    history.calls.append(Call(Report(FIRST[0], "r", True, False), 1, 2, "VERSION_NOT_FOUND"))
    history.runs.append(history.calls[-1].request.run)


def log_a_changed_history(history):
    history.logged["history_changed"] += 1


DAMAGE = {
    keep_a_runs_change_without_the_run: {"no partial write"},
    keep_a_run_without_its_change: {"no run without its change"},
    keep_a_run_twice: {"no stray run"},
    keep_a_refused_run: {"no stray run"},
    log_a_changed_history: {"no alarm"},
    forget_the_last_write: {"no lost write"},
    keep_half_an_apply: {"no partial write"},
    keep_a_version_without_its_event: {"no partial write"},
    commit_a_refused_write: {"no partial write"},
    skip_a_revision: {"no revision gap"},
    keep_two_latest: {"one latest", "no partial write"},
    repeat_a_message: {"no watch repeat"},
    swap_two_messages: {"watch in order"},
    drop_a_message: {"no watch gap"},
    end_a_watch_early: {"no watch gap"},
    drop_an_event_from_a_message: {"no watch gap"},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_rejects_damage(history, damage):
    damage(history)
    assert set(broken_promises(history)) == DAMAGE[damage]


def test_every_promise_has_a_history_that_breaks_it():
    assert {promise for promise, _ in FORBIDDEN.values()}.union(*DAMAGE.values()) == set(PROMISES)
