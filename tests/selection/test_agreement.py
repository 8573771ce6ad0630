"""The SQL filter, the recheck and a brute-force reading of the rules agree, on random input."""

import random
from contextlib import closing
from fractions import Fraction

import pytest

from tests.support.random_catalogs import QUANTIZED, fill, random_request
from trainshape.client import NoTrainingConfiguration
from trainshape.domain.jobs import canonical_job, criteria_of
from trainshape.selection.constraints import failures
from trainshape.store.candidates import fitting_versions
from trainshape.store.database import Database
from trainshape.store.reader import Listing, Reader
from trainshape.v1 import resources_pb2 as pb
from trainshape.v1.selection_pb2 import SelectShapeRequest
from trainshape.wire.selection import read_selection

pytestmark = pytest.mark.slow


def match_rank(request, snapshot, models):
    model = models.get(request.base_model, request.model)
    lineage, parent = [], model.derived_from
    while parent:
        lineage.append(parent)
        parent = models[parent].derived_from if parent in models else ""
    if snapshot.base_model == request.base_model:
        return 1
    tp = max(snapshot.trainer_sharding_scheme.tensor_parallelism, 1)
    if snapshot.base_model in lineage:
        tuned = [model, *(models[name] for name in lineage[:-1])]
        sizes = [each.parameter_count for each in tuned if each.parameter_count][:1]
        heads = [each.num_attention_heads for each in tuned if each.num_attention_heads][:1]
        largest = 1.5 * snapshot.parameter_count or float("inf")
        fits = all(size <= largest for size in [*sizes, request.model.parameter_count])
        if fits and not any(count % tp for count in [*heads, request.model.num_attention_heads]):
            return 2
    if request.allow_compatible and model.model_type and model.parameter_count:
        size = Fraction(snapshot.parameter_count, model.parameter_count)
        if snapshot.model_type == model.model_type and 1 <= size <= 1.5:
            return None if model.num_attention_heads % tp else 3
    return None


def is_candidate(r, version):
    s = version.snapshot
    _, owner, _, shape_id, _, _ = version.name.split("/")
    shape = f"accounts/{owner}/trainingShapes/{shape_id}"
    types = [each for each in [r.accelerator_type, *r.alternative_accelerator_types] if each]
    role_mode = {r.REFERENCE: pb.FORWARD_ONLY}.get(r.trainer_role, pb.POLICY_TRAINER)
    pinned = {
        "": version.latest_validated,
        shape: version.latest_validated,
        f"{shape}/versions/latest": version.latest_validated,
        version.name: version.validated,
    }
    return all(
        [
            s.trainer_mode == (pb.LORA_TRAINER if r.lora_rank else role_mode),
            s.max_supported_context_length >= r.max_seq_len,
            s.accelerator_type in (types or [s.accelerator_type]),
            s.accelerator_type not in r.excluded_accelerator_types,
            s.node_count <= (r.max_node_count or 99),
            s.accelerator_count <= (r.max_accelerator_count or 99),
            r.base_model_weight_precision.upper() in ("", s.base_model_weight_precision.upper()),
            not r.deployment_shape
            or s.deployment_shape_version == r.deployment_shape
            or s.deployment_shape_version.startswith(f"{r.deployment_shape}/versions/"),
            version.evidence.kind == pb.Evidence.RUN or not r.run_evidence_only,
            version.public or (owner == r.account and not r.public_only),
            owner == (r.shape_account or owner),
            pinned.get(r.training_shape, False),
        ]
    )


def brute_force(request, versions, models):
    """The names of the versions that fit, in order. Stable sorts, the weakest rule first."""
    found = [
        version
        for version in versions
        if is_candidate(request, version) and match_rank(request, version.snapshot, models)
    ]
    found.sort(key=lambda v: v.name)
    if request.ranking == request.SMALLEST_CONTEXT:
        found.sort(key=lambda v: v.create_time.ToMicroseconds(), reverse=True)
    found.sort(key=lambda v: v.snapshot.max_supported_context_length)
    if request.ranking != request.SMALLEST_CONTEXT:
        found.sort(key=lambda v: v.snapshot.node_count * v.snapshot.accelerator_count)
    if request.ranking == request.HIGHEST_THROUGHPUT:
        found.sort(key=lambda v: v.evidence.tokens_per_second_per_accelerator, reverse=True)
    found.sort(key=lambda v: v.snapshot.base_model_weight_precision in QUANTIZED)
    for name in reversed([request.accelerator_type, *request.alternative_accelerator_types]):
        found.sort(key=lambda v: v.snapshot.accelerator_type != name)
    found.sort(key=lambda v: match_rank(request, v.snapshot, models))
    return [version.name for version in found]


@pytest.mark.parametrize("seed", range(4))
def test_filter_recheck_server_and_brute_force_agree(server, client, seed):
    rng = random.Random(seed)
    fill(client, rng)
    listed = list(client.list_versions())
    models = {model.base_model: model for model in client.list_models()}
    hits = 0
    with closing(Database(server.database)) as database, database.session() as session:
        reader = Reader(session)
        reference, stored = reader.reference(), list(reader.versions(Listing()))
        for _ in range(300):
            request = SelectShapeRequest(**random_request(rng), max_alternatives=10)
            expected = brute_force(request, listed, models)
            job = canonical_job(read_selection(request).job, reference.accelerators)
            criteria = criteria_of(job, reference)
            by_sql = {
                each.name for each in reader.found_by(fitting_versions(reader.revision, criteria))
            }
            by_recheck = {each.name for each in stored if not failures(criteria, each)}
            assert by_sql == by_recheck == set(expected), request
            try:
                answer = client.select_shape(request)
            except NoTrainingConfiguration:
                assert not expected, request
            else:
                hits += 1
                names = [version.name for version in (answer.version, *answer.alternatives)]
                assert names == expected[:11], request
                assert answer.match == match_rank(request, answer.version.snapshot, models)
    assert 100 < hits < 290, "the requests must both hit and miss"
    assert server.metric("trainshape_recheck_drops_total") == 0
