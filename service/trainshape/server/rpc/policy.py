"""What each RPC must declare: who may call it, and what a caller with an account is kept to."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import MethodDescriptor

from trainshape.domain.callers import Caller, Role
from trainshape.domain.errors import PermissionDenied, Reason
from trainshape.wire.rpcs import snake_case

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Confinement(Enum):
    FILTERED = "sees and writes only what its account may"
    NOT_NEEDED = "may call it; it holds no account's data"
    DENIED = "is refused"


class Policy(NamedTuple):
    role: Role
    """The lowest role that may call it."""
    confinement: Confinement | str
    """Or the path of the request's account, such as `job.account`, which must be the caller's."""
    own_limits: bool = False
    """The servicer checks the request's size, in place of `limit_violations`."""
    parse: Callable[[Any], Any] | None = None
    """Turns the request into what the servicer takes. Results are cached for small requests."""
    reports_run: bool = False
    """It may wait for a lock though any reader may call it, so it is admitted apart."""

    def authorize(self, method: str, caller: Caller) -> None:
        if caller.role < self.role:
            needed, held = self.role.name.lower(), caller.role.name.lower()
            message = f"{method} needs the role {needed}; this token has {held}"
            raise PermissionDenied(Reason.ROLE_TOO_LOW, message)
        if caller.account and self.confinement is Confinement.DENIED:
            message = f"{method} is not for a token that has an account"
            raise PermissionDenied(Reason.ACCOUNT_NOT_ALLOWED, message)


def rpc(role: Role, confinement: Confinement | str, **options: Any) -> Callable[[_Method], _Method]:
    """Serve the RPC that this method is named after. The arguments are those of `Policy`."""

    def declare(method: _Method) -> _Method:
        vars(method)["policy"] = Policy(role, confinement, **options)
        return method

    return declare


def declared(servicer: object, method: MethodDescriptor) -> tuple[Callable[..., Any], Policy]:
    """The servicer's method for an RPC, and its policy. Without one, the server doesn't start."""
    serve: Any = getattr(servicer, snake_case(method.name), None)
    if not hasattr(serve, "policy"):
        raise TypeError(f"{method.full_name} has no method that @rpc gives a role and confinement")
    return serve, serve.policy
