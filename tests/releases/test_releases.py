"""Each release's own code, beside today's. An archive is `git archive` of its commit."""

import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.store.released_catalog import answers
from tests.support.catalogs import RUN, apply, shape, version_name
from tests.support.random_catalogs import fill, random_change
from tests.support.servers import clean_environment, command_in
from trainshape.manifest import dump, load, starter_catalog

pytestmark = pytest.mark.slow

CALLS = """
import shlex
import asyncio, json, sys
from trainshape import client as api, launch, manifest, slots
from trainshape.wire.resources import read_snapshot

target, job = sys.argv[1], {"base_model": "Qwen/Qwen3-8B", "accelerator_type": "H100"}
with api.Client(target) as client:
    version = client.select_shape(**job).version
    draft = client.create_version(parent="accounts/a/trainingShapes/s", snapshot=version.snapshot)
    name = draft.version.name
    client.validate_version(name=name, evidence={"kind": "RUN", "uri": "u"})
    try:
        client.select_shape(base_model="absent")
    except api.NoTrainingConfiguration as miss:
        reason = miss.reason
    hosts, script = slots.resolve_slots("a:8"), launch.Script(["train.py"])
    plan = launch.plan_launch(version.name, read_snapshot(version.snapshot), hosts, script)
    served = client.plan_launch(job=job, slots={"hostfile": "a:8"}, command=["train.py"])
    # A later server sets more variables. The rest of its line must be the same.
    added = set(served.nodes[0].env) - set(plan.nodes[0].env)
    kept = [each for each in shlex.split(served.nodes[0].shell) if each.split("=")[0] not in added]
    files = manifest.load(["examples/catalog.yaml"]).catalog

    async def coverage():
        async with api.AsyncClient(target) as other:
            return bool((await other.get_coverage()).cells)

    print(json.dumps([
        version.name, reason, kept == shlex.split(plan.nodes[0].shell),
        list(client.revoke_versions(names=[name]).revoked), client.get_version(name=name).state,
        len(client.apply_catalog(catalog=files, dry_run=True).changes),
        len(list(client.list_versions())), len(client.export_catalog().catalog.shapes),
        len(client.explain_selection(request={**job, "accelerator_type": "B200"}).hints),
        len(list(client.list_demand(unmet_only=True))), len(list(client.list_models())),
        len(list(client.list_events(after_revision=1))), next(client.watch_catalog()).revision,
        len(client.plan_unshard(dims="h(tp) # dp:replicated", ranks=served.ranks).steps),
        client.resolve_slots(hostfile="a:8").world_size, asyncio.run(coverage()),
    ]))
"""


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("*.tar.gz")), ids=lambda p: p.name[:4]
)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="tar")
    return folder


def python(release, target, *arguments, released_library=True):
    environment = clean_environment() | {"TRAINSHAPE_TARGET": target}
    if released_library:
        environment["PYTHONPATH"] = os.fspath(release / "service")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=release, env=environment, **output
    ).stdout


@pytest.mark.parametrize("released_library", [True, False], ids=["its library", "today's library"])
def test_its_programs_and_examples_work_against_todays_server(
    release, start_server, released_library
):
    server = start_server()
    server.client().apply_catalog(catalog=starter_catalog())

    def run(*arguments):
        return python(release, server.target, *arguments, released_library=released_library)

    where = run("-c", "import trainshape; print(trainshape.__file__)")
    assert where.startswith(str(release)) == released_library
    printed = run("-c", CALLS, server.target)
    assert printed.startswith("["), printed
    first = "accounts/starter/trainingShapes/qwen3-8b-full-8xh100-80gb-4k-b1161acfa02a/versions/1"
    assert json.loads(printed) == [
        *(first, "NO_TRAINING_CONFIGURATION", True, [version_name("a/s")], 3),
        *(8, 591, 590, 3, 1, 153, 3, 1, 1, 8, True),
    ]
    assert "4 added" in run("-m", "trainshape", "apply", "examples/catalog.yaml")
    submitted = run("examples/submit_job.py", "H100")
    assert submitted.startswith(f"policy:    {version_name('qwen3-8b-32k')}\n"), submitted
    assert submitted.endswith("% full\n"), submitted
    assert run("examples/submit_job.py", "B200").startswith("No training configuration available")


def test_a_database_that_its_server_wrote_opens_whole(
    release, new_database, spawn_server, start_server, tmp_path
):
    """Larger and more varied than the frozen ones: several of the migration's pages."""
    database, rng = new_database(), random.Random(2)
    old = spawn_server("--database", database, "--starter", command=command_in(release / "service"))
    client = old.client()
    fill(client, rng)
    for _ in range(4):
        client.apply_catalog(**random_change(rng))
    for public in (True, False):
        apply(client, *(shape(f"bulk/s{n}", public=public, base_model="é") for n in range(1100)))
    later = {**RUN, "uri": "later"}
    client.validate_version(name=version_name("bulk/s7"), evidence=later)
    client.select_shape(base_model="é", account="bulk")
    before = answers(client, has_runs=False)
    exported = python(release, old.target, "-m", "trainshape", "export")
    assert old.stop() == 0

    client = start_server(database).client()
    assert answers(client, has_runs=False) == before
    assert dump(client.export_catalog()) == exported
    (tmp_path / "export.yaml").write_text(exported, encoding="utf-8")
    assert not client.apply_catalog(catalog=load(tmp_path / "export.yaml").catalog).changes
    (warning,) = apply(client, shape("bulk/s7", public=False, base_model="é")).warnings
    assert "'later', is newer than the file's and is kept" in warning
