"""Authentication and request metrics, applied to every request."""

import hmac
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recbole_kgil.options.serving import TOKEN_VARIABLE, is_loopback
from recbole_kgil.serving.http.metrics import ServerMetrics

PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
COUNTED_PATHS = ("/recommend", "/audience", "/explain", "/score", "/metrics", *PUBLIC_PATHS)


def build_error_response(
    status: int, message: str, headers: dict[str, str] | None = None
) -> JSONResponse:
    """Return a response with the body `{"error": message}`."""
    return JSONResponse({"error": message}, status, headers)


def _is_loopback_host(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "localhost")
    except ValueError:
        return False


class AuthMiddleware:
    """Requires the bearer token or, if there is none, a loopback Host header. Records metrics."""

    def __init__(self, app: ASGIApp, token: str | None, metrics: ServerMetrics) -> None:
        self._app = app
        self._token = token
        self._metrics = metrics

    def _check_authorization(self, headers: Headers) -> JSONResponse | None:
        """Return the error response for an unauthorized request, or else None."""
        if self._token is None:
            if _is_loopback_host(headers.get("host", "")):  # another name may be DNS rebinding
                return None
            advice = f"To serve another host name, start the server with {TOKEN_VARIABLE} set."
            return build_error_response(403, f"The Host header must name loopback. {advice}")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_valid = hmac.compare_digest(token.strip().encode("latin-1"), self._token.encode())
        if scheme.lower() == "bearer" and is_valid:
            return None
        message = "Send the server's token in the header Authorization: Bearer TOKEN."
        return build_error_response(401, message, {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.perf_counter()
        path = scope["path"] if scope["path"] in COUNTED_PATHS else "other"
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        error_response = self._check_authorization(Headers(scope=scope))
        scope["is_authorized"] = error_response is None
        app = self._app if error_response is None or path in PUBLIC_PATHS else error_response
        try:
            await app(scope, receive, send_and_record_status)
        finally:
            self._metrics.requests.labels(path, status).inc()
            self._metrics.seconds.labels(path).observe(time.perf_counter() - start)
