"""Demand is bounded for each account, and says what a launch needs and what was lost."""

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    pass
