"""JWTs, checked against an issuer's published keys."""

import asyncio
import math
import time

import jwt
from cachetools import TTLCache

from trainshape.domain.callers import Caller, caller_from_claims
from trainshape.domain.errors import InvalidArgument, Reason, Unauthenticated, Unavailable
from trainshape.telemetry.logs import Logger

# No `none` and no HMAC: a published key must never work as a shared secret.
_ALGORITHMS = frozenset(
    {"EdDSA", *(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512))}
)
_FETCH_TIMEOUT_SECONDS = 3
_REFRESH_SECONDS = 300
_KEY_LIFE_SECONDS = 3600
"""How long keys serve while the issuer can't be reached."""
_RETRY_SECONDS = 5
"""Between fetches, so that made-up key ids can't flood the issuer."""
_CLOCK_SKEW_SECONDS = 30
_MAX_CACHED_TOKENS = 10_000
_CACHE_SECONDS = 60


class JwtVerifier:
    def __init__(self, jwks_url: str, issuer: str, audience: str, log: Logger) -> None:
        self._client = jwt.PyJWKClient(
            jwks_url, cache_jwk_set=False, timeout=_FETCH_TIMEOUT_SECONDS
        )
        self._issuer = issuer
        self._audience = audience
        self._log = log
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        # A signature takes longer to check than a selection does to make.
        self._verified: TTLCache[str, tuple[Caller, int]] = TTLCache(
            _MAX_CACHED_TOKENS, _CACHE_SECONDS
        )

    async def verify(self, token: str) -> Caller:
        caller, expiry = self._verified.get(token, (None, 0))
        if caller and time.time() < expiry:
            return caller
        try:
            header = jwt.get_unverified_header(token)
            if str(header.get("alg")) not in _ALGORITHMS:
                raise jwt.InvalidAlgorithmError("its algorithm is not allowed")
            claims = jwt.decode(
                token,
                await self._key(header.get("kid")),
                algorithms=list(_ALGORITHMS),
                issuer=self._issuer,
                audience=self._audience,
                # The leeway is for `nbf` and `iat`. `exp` is checked again below, with none.
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"]},
            )
            if int(claims["exp"]) <= time.time():
                raise jwt.ExpiredSignatureError("Signature has expired")
            caller = caller_from_claims(claims["sub"], claims.get("role"), claims.get("account"))
        except (jwt.PyJWTError, InvalidArgument) as error:
            raise Unauthenticated(Reason.INVALID_TOKEN, f"the JWT is refused: {error}") from None
        self._verified[token] = caller, int(claims["exp"])
        return caller

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        now = time.monotonic()
        key = self._known_key(key_id)
        wanted = key is None or now - self._fetched_at > _REFRESH_SECONDS
        if wanted and now - self._tried_at > _RETRY_SECONDS:
            self._tried_at = now
            self._fetching = asyncio.create_task(self._fetch())
        if key is None and self._fetching:
            await asyncio.shield(self._fetching)
            key = self._known_key(key_id)
        if key:
            return key
        if self._fetched_at < self._tried_at:
            raise Unavailable(
                Reason.JWKS_UNAVAILABLE, "the issuer's keys can't be fetched; try again"
            )
        raise jwt.InvalidKeyError("the issuer has no key with its id")

    def _known_key(self, key_id: str | None) -> jwt.PyJWK | None:
        if time.monotonic() - self._fetched_at > _KEY_LIFE_SECONDS:
            return None
        matching = [key for key in self._keys if key_id in (None, key.key_id)]
        return matching[0] if len(matching) == 1 else None

    async def _fetch(self) -> None:
        try:
            self._keys = (await asyncio.to_thread(self._client.get_jwk_set)).keys
        except Exception as error:
            self._log.error("jwks_unavailable", cause=str(error))
        else:
            self._keys = [key for key in self._keys if key.public_key_use in ("sig", None)]
            self._fetched_at = time.monotonic()
