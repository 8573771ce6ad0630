"""Structured logs: a JSON object a line, or readable lines on a terminal."""

from typing import Any, TextIO, TypeAlias

import msgspec
import structlog

Logger: TypeAlias = structlog.typing.FilteringBoundLogger


def create_logger(stream: TextIO, level: str = "info") -> Logger:
    rendering: list[Any] = [structlog.processors.format_exc_info, _json_line]
    if stream.isatty():
        # Values are shown by their repr, so a caller's text can't carry escape codes. Plain
        # tracebacks show no local variables, which may hold tokens.
        rendering = [
            structlog.dev.ConsoleRenderer(
                repr_native_str=True,
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    logger: Logger = structlog.wrap_logger(
        structlog.WriteLogger(stream),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            *rendering,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        context_class=dict,
    ).bind()
    return logger


def _json_line(_logger: object, _method: str, fields: dict[str, Any]) -> str:
    level_first = {"level": fields["level"], "event": fields["event"], **fields}
    return msgspec.json.encode(level_first).decode()
