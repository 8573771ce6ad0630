"""A parsed filter as a SQL condition with bound values."""

import operator
from typing import Any

import sqlalchemy as sa

from trainshape.domain.filters import Comparison, Filter
from trainshape.domain.versions import State
from trainshape.store.tables import versions

_OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def filter_condition(node: Filter) -> sa.ColumnElement[bool]:
    if isinstance(node, Comparison):
        condition: sa.ColumnElement[bool] = _comparison(node)
        return condition
    # SQLite's parser has a stack of 100, and a group takes less of it in first place.
    terms = map(filter_condition, sorted(node.terms, key=_depth, reverse=True))
    return sa.and_(*terms) if node.operator == "AND" else sa.or_(*terms)


def _depth(node: Filter) -> int:
    return 0 if isinstance(node, Comparison) else 1 + max(map(_depth, node.terms))


def _comparison(node: Comparison) -> Any:
    if node.field == "validated":
        wanted = node.value == (node.operator == "=")
        return _OPERATORS["=" if wanted else "!="](versions.c.state, State.VALIDATED.value)
    column = node.field.replace("evidence.", "evidence_").rpartition(".")[2]
    return _OPERATORS[node.operator](versions.c[column], node.value)
