"""Models, and the fine-tunes that descend from them."""

from collections.abc import Iterator, Mapping

from trainshape.domain.records import Int64, Record


class Model(Record, frozen=True):
    """A model's facts. Zero or empty means unknown."""

    base_model: str = ""
    model_type: str = ""
    parameter_count: Int64 = 0
    num_attention_heads: int = 0
    derived_from: str = ""


def ancestors(model: Model, models: Mapping[str, Model]) -> Iterator[str]:
    """The models that `model` descends from, nearest first. The last need not be registered."""
    seen = {model.base_model}
    parent = model.derived_from
    while parent and parent not in seen:
        yield parent
        seen.add(parent)
        parent = models[parent].derived_from if parent in models else ""
