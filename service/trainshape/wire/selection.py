"""Jobs, answers, explanations and demand, to and from their messages."""

import functools
from typing import Any, NamedTuple

from trainshape.catalog.explain import Explanation
from trainshape.catalog.selector import Answer
from trainshape.domain.errors import InvalidArgument
from trainshape.domain.jobs import Demand, Job, Ranking, TrainerRole, check_job
from trainshape.v1 import selection_pb2 as pb
from trainshape.wire.resources import by_number, read_model, write_time, write_version

_MAX_ALTERNATIVES = 10
_MAX_CANDIDATES = 1000

_READERS: dict[str, Any] = {
    "trainer_role": by_number(TrainerRole, pb.SelectShapeRequest.TrainerRole).__getitem__,
    "ranking": by_number(Ranking, pb.SelectShapeRequest.Ranking).__getitem__,
    "alternative_accelerator_types": tuple,
    "excluded_accelerator_types": tuple,
    "model": read_model,
    "max_staleness": lambda duration: duration.seconds + duration.nanos / 1e9,
}

# The same few versions win again and again. The messages are only ever copied.
_winning_version = functools.lru_cache(maxsize=4096)(write_version)


class Ask(NamedTuple):
    """A `SelectShapeRequest`: its job, and how to answer."""

    job: Job
    max_alternatives: int
    max_staleness: float
    """In seconds."""


def read_ask(message: pb.SelectShapeRequest) -> Ask:
    """Takes a message that has passed `limit_violations`, and checks the rest."""
    fields = {field.name: value for field, value in message.ListFields()}
    for name in fields.keys() & _READERS.keys():
        fields[name] = _READERS[name](fields[name])
    alternatives = fields.pop("max_alternatives", 0)
    staleness = fields.pop("max_staleness", 0)
    if not 0 <= alternatives <= _MAX_ALTERNATIVES:
        raise InvalidArgument(
            "INVALID_REQUEST" if alternatives < 0 else "LIMIT_EXCEEDED",
            f"max_alternatives must be from 0 to {_MAX_ALTERNATIVES}, not {alternatives}",
        )
    if staleness < 0:
        raise InvalidArgument("INVALID_REQUEST", "max_staleness must not be negative")
    job = Job(**fields)
    check_job(job)
    return Ask(job, alternatives, staleness)


def write_job(job: Job) -> pb.SelectShapeRequest:
    return pb.SelectShapeRequest(**job.stated())


def write_answer(answer: Answer, max_alternatives: int, request_id: str) -> pb.SelectShapeResponse:
    """The first choice, and the next ones as alternatives."""
    version, match = answer.choices[0]
    response = pb.SelectShapeResponse(
        version=_winning_version(version),
        match=pb.SelectShapeResponse.Match.ValueType(match),
        revision=answer.revision,
        request_id=request_id,
        stale=answer.stale,
    )
    for version, _ in answer.choices[1 : 1 + max_alternatives]:
        response.alternatives.append(_winning_version(version))
    return response


def write_explanation(
    explanation: Explanation, max_alternatives: int, request_id: str
) -> pb.ExplainSelectionResponse:
    answer, verdicts, hints = explanation
    response = pb.ExplainSelectionResponse(
        selection=write_answer(answer, max_alternatives, request_id) if answer.choices else None,
        revision=answer.revision,
        candidate_count=len(verdicts),
    )
    for version, failed in verdicts[:_MAX_CANDIDATES]:
        response.candidates.add(name=version.name, failed=failed, version=write_version(version))
    for description, job in hints:
        response.hints.add(description=description, request=write_job(job))
    return response


def write_demand(demand: Demand, met: bool) -> pb.Demand:
    return pb.Demand(
        request=write_job(demand.job),
        count=demand.calls,
        last_time=write_time(demand.last_time),
        met=met,
    )
