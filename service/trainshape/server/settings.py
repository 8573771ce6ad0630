"""How a server is configured, and which combinations it refuses."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from trainshape.domain.errors import InvalidArgument, quote


@dataclass(frozen=True)
class Settings:
    """`trainshape serve --help` describes each field."""

    database: str = field(repr=False)
    listen: str = "127.0.0.1:50051"
    workers: int = 1
    insecure: bool = False
    tokens: Path | None = None
    jwks_url: str = ""
    jwt_issuer: str = ""
    jwt_audience: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    max_pending: int = 256
    max_watches: int = 1000
    drain_seconds: float = 25
    metrics_listen: str = ""
    otlp_endpoint: str = ""
    log_level: str = "info"

    def __post_init__(self) -> None:
        host, _ = split_address(self.listen, "--listen")
        if self.metrics_listen:
            split_address(self.metrics_listen, "--metrics-listen")
        if not (self.checks_callers or self.insecure or is_loopback(host)):
            raise _invalid(
                f"without --tokens or --jwks-url, anyone who can reach {self.listen} could edit "
                "the catalog; listen on loopback, or accept that with --insecure"
            )
        if len({bool(self.jwks_url), bool(self.jwt_issuer), bool(self.jwt_audience)}) > 1:
            raise _invalid("--jwks-url, --jwt-issuer and --jwt-audience go together")
        if self.jwks_url:
            try:
                url = urlsplit(self.jwks_url)
            except ValueError as error:
                raise _invalid(f"--jwks-url is malformed: {error}") from None
            plain_allowed = self.insecure or is_loopback(url.hostname or "")
            if url.scheme != "https" and not (url.scheme == "http" and plain_allowed):
                raise _invalid("--jwks-url must be https, or http on loopback or with --insecure")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise _invalid("--tls-cert and --tls-key go together, and --tls-client-ca needs both")

    @property
    def checks_callers(self) -> bool:
        return bool(self.tokens or self.jwks_url)


def split_address(address: str, option: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise _invalid(f"{option} {quote(address)} is not HOST:PORT")
    return host, int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument("INVALID_SETTINGS", message)
