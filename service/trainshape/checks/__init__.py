"""Whether a snapshot can run, given its model, its accelerator and its framework. Pure."""

from trainshape.checks.checking import check, has_error
from trainshape.checks.rules import RULES, Rule

__all__ = ["RULES", "Rule", "check", "has_error"]
