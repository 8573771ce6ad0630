"""Who is calling, and what that lets them see."""

from enum import IntEnum
from typing import NamedTuple

from trainshape.domain.errors import PermissionDenied, quote
from trainshape.domain.versions import Version


class Role(IntEnum):
    """Each role may do all that the ones before it may."""

    READER = 1
    OPERATOR = 2
    EDITOR = 3


class Caller(NamedTuple):
    name: str
    role: Role
    account: str = ""
    """Set for a reader that is confined to one account."""

    def acting_as(self, account: str) -> str:
        """The account that a request is for, given the one that it names (or none)."""
        if self.account and account not in ("", self.account):
            raise PermissionDenied(
                "ACCOUNT_NOT_ALLOWED",
                f"this token acts as account {self.account}, not as {quote(account)}",
            )
        return self.account or account

    def may_see(self, version: Version) -> bool:
        # A draft stays hidden after it is revoked: it was never published.
        published = version.public and version.validate_revision > 0
        return not self.account or version.account == self.account or published


ANONYMOUS = Caller("anonymous", Role.EDITOR)
