"""A timeout for stalled connections. uvicorn's own covers only the idle time after a response."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_TIMEOUT_SECONDS = 30.0


class StallTimeoutProtocol(H11Protocol):
    """Aborts a connection whose client takes too long to send a request or to read a response.

    The time runs from the connection or the previous response. The server's own work never counts.
    """

    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_stall_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        super().connection_lost(exc)

    def _restart_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        unsent_bytes = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(
            STALL_TIMEOUT_SECONDS, self._abort_if_stalled, unsent_bytes
        )

    def _abort_if_stalled(self, previous_unsent_bytes: int) -> None:
        cycle, unsent_bytes = self.cycle, self.transport.get_write_buffer_size()
        is_computing = cycle is not None and not cycle.more_body and not cycle.response_complete
        if (is_computing and not unsent_bytes) or unsent_bytes < previous_unsent_bytes:
            self._restart_stall_timer()
        else:
            self.transport.abort()
