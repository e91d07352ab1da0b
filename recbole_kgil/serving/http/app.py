"""The routes of the HTTP API."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio.to_thread
import numpy as np
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from recbole_kgil.errors import KGILError, OptionError, RunError
from recbole_kgil.serving import explaining, rendering
from recbole_kgil.serving.handler import WarningCallback
from recbole_kgil.serving.http import limits, schemas
from recbole_kgil.serving.http.metrics import ServerMetrics
from recbole_kgil.serving.http.middleware import AuthMiddleware, build_error_response
from recbole_kgil.serving.http.reloading import LoadedRun, RunReloader

RELOAD_INTERVAL_SECONDS = 0.5
MAX_INLINE_SECONDS = 0.005  # cheaper work runs on the event loop, where it needs no thread switch
MAX_REQUEST_THREADS = 4  # bounds the memory of the other work
CLIENT_CLOSED_REQUEST = 499  # nginx's status; it appears only in the metrics

# Returns a response's content. The event is set when the client has disconnected.
ContentBuilder = Callable[[WarningCallback, threading.Event], dict[str, Any]]


async def _read_json_body(request: Request) -> dict[str, Any]:
    too_large = HTTPException(413, f"The body exceeds {limits.MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise too_large
    try:
        keywords = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise OptionError(f"The body is not JSON: {error}.") from None
    if not isinstance(keywords, dict):
        raise OptionError('The body must be a JSON object, as in {"users": ["196"], "k": 10}.')
    return keywords


def _build_json_response(content: dict[str, Any]) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def _iterate_rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one dict for each row of `columns`, which are lists or arrays."""
    lists = (each.tolist() if isinstance(each, np.ndarray) else each for each in columns.values())
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))


class _Routes:
    """The route handlers. FastAPI shows their docstrings in the OpenAPI document."""

    def __init__(self, reloader: RunReloader, metrics: ServerMetrics) -> None:
        self._reloader = reloader
        self._metrics = metrics
        self._thread_limiter = anyio.CapacityLimiter(MAX_REQUEST_THREADS)

    async def _build_response(
        self, request: Request, run: LoadedRun, list_count: float, build_content: ContentBuilder
    ) -> Response:
        """Run `build_content`, whose estimated cost is that of `list_count` top-k lists.

        Expensive work waits for a thread, and is dropped if its client disconnects meanwhile.
        """
        disconnected = threading.Event()

        def build_json_response() -> Response:
            warnings: list[str] = []
            content = build_content(warnings.append, disconnected)
            if warnings:
                self._metrics.warnings.inc()
                content["warnings"] = warnings
            return _build_json_response(content)

        if list_count * run.seconds_per_list <= MAX_INLINE_SECONDS:
            return build_json_response()
        scope = anyio.CancelScope()

        async def cancel_on_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            disconnected.set()
            scope.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            with scope:
                return await anyio.to_thread.run_sync(
                    build_json_response, limiter=self._thread_limiter
                )
        finally:
            watcher.cancel()
        raise ClientDisconnect

    async def recommend(self, request: Request) -> Response:
        """Return the top items for users, for a history or a basket, or similar to other items."""
        keywords, run = await _read_json_body(request), self._reloader.loaded_run
        query = run.recommender.build_query(**keywords)
        list_count = limits.check_recommend_query(query) * max(query.options.k / 20, 1)
        list_count += query.event_count / 100 + query.rules.count
        if query.options.reasons:
            list_count *= query.options.k
        if query.options.exclude == "history":  # the test scorer is loaded on first use
            list_count = math.inf

        def build_content(warn: WarningCallback, disconnected: threading.Event) -> dict[str, Any]:
            handler = run.recommender.get_handler(query.options.exclude)
            key_column, rows = "similar_to" if query.similar_to else "user", []
            for block in handler.rank_items(query, warn):
                if disconnected.is_set():
                    raise ClientDisconnect
                columns: dict[str, Any] = {
                    key_column: np.array(block.keys, object)[block.key_index],
                    "rank": block.rank,
                    "item": handler.items.take(block.item),
                    "score": block.score,
                }
                if query.options.reasons:
                    columns |= {"name": block.names, "reason": block.reasons}
                rows += [*_iterate_rows(columns)]
            return {"recommendations": rows}

        return await self._build_response(request, run, list_count, build_content)

    async def rank_audience(self, request: Request) -> Response:
        """Return the top users for each of some items."""
        keywords, run = await _read_json_body(request), self._reloader.loaded_run
        query = run.recommender.build_audience_query(**keywords)
        limits.check_audience_query(query)

        def build_content(warn: WarningCallback, _: threading.Event) -> dict[str, Any]:
            columns = run.recommender.get_handler().rank_users(query, warn)
            return {"audience": [*_iterate_rows(columns)]}

        return await self._build_response(request, run, math.inf, build_content)

    async def explain(self, request: Request) -> Response:
        """Explain the score of one item for one user."""
        keywords, run = await _read_json_body(request), self._reloader.loaded_run
        query = run.recommender.build_explain_query(**keywords)
        limits.check_explain_query(query)

        def build_content(warn: WarningCallback, _: threading.Event) -> dict[str, Any]:
            handler = run.recommender.get_handler(query.user_query.options.exclude)
            return rendering.render_dict(explaining.build_explanation(handler, query, warn))

        return await self._build_response(request, run, math.inf, build_content)

    async def score(self, request: Request) -> Response:
        """Return the scores of given user-item pairs."""
        keywords, run = await _read_json_body(request), self._reloader.loaded_run
        query = run.recommender.build_score_query(**keywords)
        list_count = limits.check_score_query(query) + len(query.items) / 100

        def build_content(warn: WarningCallback, _: threading.Event) -> dict[str, Any]:
            scores = run.recommender.get_handler().score_pairs(query, warn)
            columns = {"user": query.users, "item": query.items, "score": scores}
            return {"scores": [*_iterate_rows(columns)]}

        return await self._build_response(request, run, list_count, build_content)

    async def get_health(self, request: Request) -> Response:
        """Return the status and, for an authorized request, the run and its model."""
        content = {"status": "ok"}
        if request.scope["is_authorized"]:
            recommender = self._reloader.loaded_run.recommender
            content["run"] = recommender.directory.name
            content["model"] = recommender.get_handler().scorer.model
        return _build_json_response(content)

    def get_metrics(self) -> Response:
        """Return request counts and latencies in Prometheus's text format."""
        return Response(self._metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    async def poll_run_path(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_INTERVAL_SECONDS)
            if outcome := await anyio.to_thread.run_sync(self._reloader.reload_if_changed):
                self._metrics.switches.labels(outcome).inc()


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return build_error_response(error.status_code, error.detail, dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return build_error_response(CLIENT_CLOSED_REQUEST, "The client has disconnected.")
    if isinstance(error, RunError):  # its own message would disclose the server's paths
        return build_error_response(400, 'This run has no test scorer. Omit "exclude": "history".')
    return build_error_response(400, str(error))


def create_app(
    run: Path,
    token: str | None = None,
    initial_run: Path | None = None,
    on_switch: Callable[[Path], None] | None = None,
) -> FastAPI:
    """Load and warm up a run, and return the ASGI app that serves it.

    Args:
        run: The run directory, or a link that the app follows to each new run.
        token: The bearer token that requests must send. Without one, only loopback is served.
        initial_run: As for `RunReloader`.
        on_switch: As for `RunReloader`.

    Raises:
        RunError: The run cannot be loaded.
    """
    metrics = ServerMetrics()
    routes = _Routes(RunReloader(run, initial_run, on_switch), metrics)

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[None]:
        polling = asyncio.create_task(routes.poll_run_path())
        yield
        polling.cancel()

    app = FastAPI(
        title="recbole-kgil",
        summary="Recommendations from a saved run",
        lifespan=run_lifespan,
        redoc_url=None,
    )
    describe_route = schemas.build_route_metadata
    example: dict[str, Any] = {"users": ["196"], "k": 10}
    metadata = describe_route(schemas.RecommendRequest, example, schemas.RecommendResponse)
    app.post("/recommend", **metadata)(routes.recommend)
    example = {"items": ["242"], "k": 100}
    metadata = describe_route(schemas.AudienceRequest, example, schemas.AudienceResponse)
    app.post("/audience", **metadata)(routes.rank_audience)
    example = {"user": "196", "item": "242"}
    metadata = describe_route(schemas.ExplainRequest, example, schemas.ExplainResponse)
    app.post("/explain", **metadata)(routes.explain)
    example = {"pairs": [["196", "242"]]}
    metadata = describe_route(schemas.ScoreRequest, example, schemas.ScoreResponse)
    app.post("/score", **metadata)(routes.score)
    app.get("/health", responses={200: {"model": schemas.HealthResponse}})(routes.get_health)
    app.get("/metrics", response_class=Response)(routes.get_metrics)
    for error_type in HTTPException, KGILError, ClientDisconnect:
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(AuthMiddleware, token=token, metrics=metrics)
    if token is not None:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return app
