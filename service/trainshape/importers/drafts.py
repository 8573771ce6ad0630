"""What a reader returns: a run as far as its config states it, and where each value came from."""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

from trainshape.domain.errors import InvalidArgument, Reason
from trainshape.domain.models import Model

_T = TypeVar("_T", covariant=True)

BASE_MODEL = "base_model"
MODE = "trainer_mode"
CONTEXT = "max_supported_context_length"
PRECISION = "base_model_weight_precision"
TP = "trainer_sharding_scheme.tensor_parallelism"
PP = "trainer_sharding_scheme.pipeline_parallelism"
CP = "trainer_sharding_scheme.context_parallelism"
EP = "trainer_sharding_scheme.expert_parallelism"
MICRO_BATCH = "recipe.micro_batch_size"
GLOBAL_BATCH = "recipe.global_batch_size"


class Fact(NamedTuple, Generic[_T]):
    value: _T
    source: str
    """Words that lead a user to it: `train.yaml:12: cutoff_len`, or `--seq-length`."""


@dataclasses.dataclass
class Draft:
    """One run. A reader states what its config and its framework's defaults determine, no more.

    A reader states the mode, the framework and the three offload booleans that are true (the
    others become false). It leaves the hardware alone. If it states no model name or context, the
    user is asked for them.
    """

    fields: dict[str, Fact[Any]] = dataclasses.field(default_factory=dict)
    """By path from the snapshot, such as `recipe.optimizer` or `labels.trainer`."""
    accumulation_steps: int = 0
    """If no global batch is stated, it is this times the micro batch times dp. 0: unknown."""
    model: Model | None = None
    """The model, if the config itself describes it. It is given the run's model's name."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Warnings for the user."""

    def state(self, path: str, value: object, source: str) -> None:
        """Set a field, to a value of the type that `Snapshot` has there."""
        self.fields[path] = Fact(value, source)

    def get(self, path: str) -> Any:
        return self.fields[path].value if path in self.fields else None


def agreed(what: str, *facts: Fact[_T] | None) -> Fact[_T] | None:
    """The first of the facts that are stated. It is an error if another differs from it."""
    first, *others = [fact for fact in facts if fact] or [None]
    for other in others:
        if first and other and other.value != first.value:
            raise conflict(f"{what} is {_told(first)}, but {_told(other)}")
    return first


def conflict(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.CONFLICTING_CONFIGS, message)


def incomplete(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.INCOMPLETE_CONFIG, message)


def _told(fact: Fact[object]) -> str:
    value = str(fact.value).lower() if isinstance(fact.value, bool) else str(fact.value)[:200]
    return f"{value} ({fact.source})"
