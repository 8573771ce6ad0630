"""What the two clients share: everything but waiting."""

from typing import Any

import grpc

from trainshape.client.channel import OPTIONS, Tls, header, typed_error
from trainshape.client.check import AnswerCheck
from trainshape.client.retries import Attempts, is_transient, pause
from trainshape.client.rpcs import Rpc
from trainshape.domain.errors import TrainshapeError
from trainshape.wire import DEFAULT_ADDRESS


class BaseClient:
    _grpc: Any

    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        token: str = "",
        tls: Tls | None = None,
        timeout: float | None = None,
        retries: int = 4,
    ) -> None:
        """`timeout` is in seconds. By default selections, gets and pages have 10, the rest 600.

        Calls that meet an outage or an overload are tried `retries` more times within it. A write
        is retried only if it has `expected_revision`; if its first attempt had in fact committed,
        the retry raises `Aborted`.
        """
        self._target = target
        self._timeout = timeout
        self._retries = retries
        token = token.strip()
        self._headers = [header("authorization", f"Bearer {token}", "a token")] if token else []
        self._check = AnswerCheck(has_token=bool(token))
        self._closed = False
        if tls:
            self._channel = self._grpc.secure_channel(target, tls.credentials(), OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(target, OPTIONS)
        self._stubs: dict[Rpc, Any] = {}

    def _start(self, rpc: Rpc, request: Any, timeout: float | None, request_id: str) -> Any:
        if rpc not in self._stubs:
            stub = self._channel.unary_stream if rpc.is_stream else self._channel.unary_unary
            self._stubs[rpc] = stub(
                rpc.path, rpc.request_type.SerializeToString, rpc.response_type.FromString
            )
        headers = [header("x-request-id", request_id, "a request id")] if request_id else []
        return self._stubs[rpc](request, timeout=timeout, metadata=(*self._headers, *headers))

    def _attempts(self, rpc: Rpc, request: Any, timeout: float | None) -> Attempts:
        seconds = next(each for each in (timeout, self._timeout, rpc.timeout) if each is not None)
        return Attempts(request, seconds, self._retries)

    def _error(self, error: grpc.RpcError) -> TrainshapeError:
        return typed_error(error, self._target)

    def _resume_after(self, request: Any, message: Any) -> None:
        """With the revision's time, any server can tell if a failover has lost it."""
        request.after_revision = message.revision
        request.after_revision_time.CopyFrom(message.events[0].time)

    def _pause_before_resuming(self, failure: grpc.RpcError, failures: int) -> float:
        """A watch is resumed after any transient error, however often. Others are raised."""
        error = self._error(failure)
        if self._closed or not is_transient(error):
            raise error from None
        return pause(failures)
