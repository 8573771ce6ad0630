"""Short ways to report runs, and tokens to report them with."""

from tests.support.catalogs import version_name
from trainshape.domain.callers import Caller, Role
from trainshape.server.access.tokens import new_token
from trainshape.v1 import messages as pb

CALLERS = [
    Caller("editor", Role.EDITOR),
    Caller("operator", Role.OPERATOR),
    Caller("reader", Role.READER),
    Caller("acme-editor", Role.EDITOR, "acme"),
    Caller("acme-reader", Role.READER, "acme"),
    Caller("rival-editor", Role.EDITOR, "rival"),
    Caller("rival-reader", Role.READER, "rival"),
]
TOKENS = {caller.name: new_token(caller) for caller in CALLERS}


def report(client, run_id, outcome, length=0, *, update=False, version=None, **fields):
    """A run of the first version of acme's shape `a`, unless another is named."""
    run = {"version": version or version_name("a"), "run_id": run_id, "outcome": outcome}
    return client.report_run(run={**run, "max_seq_len": length, **fields}, update_catalog=update)


def listed(client, parent=None, **fields):
    return [run.run_id for run in client.list_runs(parent=parent or version_name("a"), **fields)]


def changes(response):
    """Each change's action, and the number of its version."""
    return [(pb.Action.Name(c.action), int(c.name.rpartition("/")[2])) for c in response.changes]
