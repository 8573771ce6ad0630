"""Who may call what."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from trainshape.domain.callers import ANONYMOUS, Caller, Role
from trainshape.domain.errors import PermissionDenied, Unauthenticated
from trainshape.server.settings import Settings
from trainshape.server.tokens import read_tokens, token_digest
from trainshape.telemetry.logs import Logger
from trainshape.v1.catalog_pb2 import GetCoverageRequest
from trainshape.v1.launch_pb2 import PlanLaunchRequest
from trainshape.v1.selection_pb2 import BatchSelectShapesRequest, SelectShapeRequest

ROLES = {
    "SelectShape": Role.READER,
    "BatchSelectShapes": Role.READER,
    "ResolveSlots": Role.READER,
    "PlanLaunch": Role.READER,
    "PlanUnshard": Role.READER,
    "PlanBatches": Role.READER,
    "GetVersion": Role.READER,
    "ListVersions": Role.READER,
    "ListAccelerators": Role.READER,
    "ListModels": Role.READER,
    "GetCoverage": Role.READER,
    "ServerReflectionInfo": Role.READER,
    "ExplainSelection": Role.OPERATOR,
    "ListDemand": Role.OPERATOR,
    "ListEvents": Role.OPERATOR,
    "WatchCatalog": Role.OPERATOR,
    "ExportCatalog": Role.OPERATOR,
    "CreateVersion": Role.EDITOR,
    "ValidateVersion": Role.EDITOR,
    "RevokeVersions": Role.EDITOR,
    "ApplyCatalog": Role.EDITOR,
}
"""The least role that each RPC needs. One that is not listed is denied to everybody."""


class Access:
    def __init__(self, settings: Settings, log: Logger) -> None:
        self._open = not settings.checks_callers
        self._tokens = read_tokens(settings.tokens) if settings.tokens else {}
        self._jwts = None
        if settings.jwks_url:
            # Loading the cryptography takes a tenth of a start.
            from trainshape.server.jwts import JwtVerifier

            self._jwts = JwtVerifier(
                settings.jwks_url, settings.jwt_issuer, settings.jwt_audience, log
            )

    async def admit(self, method: str, authorization: str) -> Caller:
        """The caller behind an `authorization` header, if they may call `method`."""
        caller = ANONYMOUS if self._open else await self._identify(authorization)
        needed = ROLES.get(method)
        if needed is None:
            raise PermissionDenied("ROLE_TOO_LOW", f"no role may call {method}")
        if caller.role < needed:
            raise PermissionDenied(
                "ROLE_TOO_LOW",
                f"{method} needs the role {needed.name.lower()}; "
                f"this token has {caller.role.name.lower()}",
            )
        return caller

    async def _identify(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated("MISSING_TOKEN", "send a token: `authorization: Bearer TOKEN`")
        if caller := self._tokens.get(token_digest(token)):
            return caller
        if self._jwts and token.count(".") == 2:
            return await self._jwts.verify(token)
        raise Unauthenticated("INVALID_TOKEN", "the token is not known")


def confine(request: Message, caller: Caller) -> None:
    """Make every part of a request that names an account name the caller's, or refuse it."""
    parts: Iterable[Any] = ()
    if isinstance(request, SelectShapeRequest | GetCoverageRequest):
        parts = [request]
    elif isinstance(request, BatchSelectShapesRequest):
        parts = request.requests
    elif isinstance(request, PlanLaunchRequest):
        parts = [request.job]
    for part in parts:
        part.account = caller.acting_as(part.account)
