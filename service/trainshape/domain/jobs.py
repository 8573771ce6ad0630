"""A job: what a caller asks a shape for."""

from enum import StrEnum
from typing import Any, NamedTuple

from trainshape.domain import names
from trainshape.domain.accelerators import AcceleratorDirectory
from trainshape.domain.catalogs import Reference
from trainshape.domain.errors import InvalidArgument, quote
from trainshape.domain.models import Model, ancestors
from trainshape.domain.snapshots import TrainerMode

_COUNTS = ("lora_rank", "max_seq_len", "max_node_count", "max_accelerator_count")


class TrainerRole(StrEnum):
    POLICY = "POLICY"
    REFERENCE = "REFERENCE"


class Ranking(StrEnum):
    FEWEST_ACCELERATORS = "FEWEST_ACCELERATORS"
    SMALLEST_CONTEXT = "SMALLEST_CONTEXT"
    HIGHEST_THROUGHPUT = "HIGHEST_THROUGHPUT"


class Job(NamedTuple):
    """The fields of a `SelectShapeRequest` that can change the choice, under the same names."""

    base_model: str = ""
    trainer_role: TrainerRole = TrainerRole.POLICY
    lora_rank: int = 0
    max_seq_len: int = 0
    accelerator_type: str = ""
    alternative_accelerator_types: tuple[str, ...] = ()
    excluded_accelerator_types: tuple[str, ...] = ()
    max_node_count: int = 0
    max_accelerator_count: int = 0
    base_model_weight_precision: str = ""
    deployment_shape: str = ""
    run_evidence_only: bool = False
    account: str = ""
    public_only: bool = False
    shape_account: str = ""
    training_shape: str = ""
    allow_compatible: bool = False
    model: Model | None = None
    ranking: Ranking = Ranking.FEWEST_ACCELERATORS

    @property
    def mode(self) -> TrainerMode:
        if self.lora_rank > 0:
            return TrainerMode.LORA_TRAINER
        if self.trainer_role is TrainerRole.REFERENCE:
            return TrainerMode.FORWARD_ONLY
        return TrainerMode.POLICY_TRAINER

    @property
    def accelerator_types(self) -> tuple[str, ...]:
        """The types that will do, in order of preference. Empty means any."""
        if self.accelerator_type:
            return (self.accelerator_type, *self.alternative_accelerator_types)
        return self.alternative_accelerator_types

    def stated(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as plain data."""
        fields: dict[str, Any] = {
            name: value
            for name, value, default in zip(self._fields, self, _DEFAULTS, strict=True)
            if value != default
        }
        if self.model:
            fields["model"] = {name: fact for name, fact in self.model._asdict().items() if fact}
        return fields


_DEFAULTS = Job()


def job_from_stated(fields: dict[str, Any]) -> Job:
    """The inverse of `Job.stated`, for data that has been through JSON."""
    job = Job(**fields)
    return job._replace(
        trainer_role=TrainerRole(job.trainer_role),
        alternative_accelerator_types=tuple(job.alternative_accelerator_types),
        excluded_accelerator_types=tuple(job.excluded_accelerator_types),
        model=Model(**{"base_model": "", **fields["model"]}) if "model" in fields else None,
        ranking=Ranking(job.ranking),
    )


class Demand(NamedTuple):
    """A job that callers have asked for."""

    job: Job
    calls: int
    last_time: int


class Criteria(NamedTuple):
    """A job with canonical names, and what the catalog knows about its model."""

    job: Job
    model: Model
    ancestors: tuple[str, ...]


def check_job(job: Job) -> None:
    """Refuse a job that is wrong whatever the catalog holds."""
    if not job.base_model.strip():
        raise InvalidArgument("INVALID_REQUEST", "base_model is required")
    for field in _COUNTS:
        if (count := getattr(job, field)) < 0:
            raise InvalidArgument("INVALID_REQUEST", f"{field} must not be negative, not {count}")
    if job.account:
        names.check_account(job.account, "account")
    if job.shape_account:
        names.check_account(job.shape_account, "shape_account")
    if job.model:
        _check_model(job.model, job.base_model)


def _check_model(model: Model, base_model: str) -> None:
    if model.base_model not in ("", base_model):
        raise InvalidArgument(
            "INVALID_REQUEST",
            f"model.base_model {quote(model.base_model)} is not base_model {quote(base_model)}; "
            "name the model that it is a fine-tune of in model.derived_from",
        )
    for field in ("parameter_count", "num_attention_heads"):
        if getattr(model, field) < 0:
            raise InvalidArgument("INVALID_REQUEST", f"model.{field} must not be negative")


def canonical_job(job: Job, accelerators: AcceleratorDirectory) -> Job:
    """The job with one spelling for each accelerator and for its pin."""
    canonical = accelerators.canonical
    return job._replace(
        accelerator_type=job.accelerator_type and canonical(job.accelerator_type),
        alternative_accelerator_types=tuple(map(canonical, job.alternative_accelerator_types)),
        excluded_accelerator_types=tuple(map(canonical, job.excluded_accelerator_types)),
        training_shape=job.training_shape and names.parse_pin(job.training_shape, "training_shape"),
    )


def criteria_of(job: Job, reference: Reference) -> Criteria:
    """Look a canonical job's model up. The catalog's facts win over the request's."""
    model = reference.models.get(job.base_model)
    if model is None:
        model = (job.model or Model(""))._replace(base_model=job.base_model)
    lineage = tuple(ancestors(model, reference.models)) if model.derived_from else ()
    return Criteria(job, model, lineage)
