"""The routes."""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from minipaged.api.admission import QueueFullError
from minipaged.api.async_llm import AsyncLLM
from minipaged.api.serving_engine import EngineStoppedError
from minipaged.sampling.sampler import NoTokenAllowedError
from minipaged.serve import protocol
from minipaged.serve.answers import Answers
from minipaged.serve.api_key import RequireKey
from minipaged.serve.body import BodyReader
from minipaged.serve.errors import ApiError
from minipaged.serve.intake import Intake
from minipaged.serve.live import PoolView, live_page
from minipaged.serve.load_log import LoadLog
from minipaged.serve.metrics import Metrics
from minipaged.serve.origins import RequireOrigin
from minipaged.serve.record import record_of
from minipaged.serve.reply import Reply
from minipaged.serve.request_log import RequestLog
from minipaged.serve.responses_input import NOTHING_IS_STORED, ResponseRequest


def make_app(
    llm: AsyncLLM, intake: Intake, api_key: str | None = None, origins: Collection[str] = ()
) -> ASGIApp:
    """These layers go around FastAPI, so that its replies of 500 pass through them too."""
    metrics = Metrics(llm, intake.names[0])
    engine = llm.shared.engine
    engine.listeners.append(LoadLog(engine).on_step)
    app: ASGIApp = _make_routes(llm, intake, metrics)
    app = RequireKey(app, api_key) if api_key else app
    app = RequireOrigin(app, origins)  # before the key, which a preflight never carries
    return RequestLog(app, metrics, api_key)


def _make_routes(llm: AsyncLLM, intake: Intake, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its generated docs would load scripts from the network
    page, pool_view, started = live_page(), PoolView(llm.shared.engine), int(time.time())
    read_body = BodyReader().read

    def describe_model(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": started, "owned_by": "minipaged"}
        return card | {"max_model_len": llm.validator.max_length}

    def reply(request: Request, answers: Answers) -> Response:
        pool_view.remember(record_of(request.scope).id, answers.requests[0].branches[0].sequence)
        return Reply(llm, answers)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return reply(request, await read_body(request, protocol.Completion, intake.completion))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return reply(request, await read_body(request, protocol.Chat, intake.chat))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return Reply(llm, await read_body(request, ResponseRequest, intake.response))

    @app.api_route("/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{_:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> Response:
        raise ApiError(400, f"Stored conversations are not supported: {NOTHING_IS_STORED}")

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise ApiError(404, "Embeddings are not supported. This server only generates text.")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(describe_model, intake.names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.require_model(name)
        return JSONResponse(describe_model(name or intake.names[0]))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return JSONResponse(await read_body(request, protocol.Tokenize, intake.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return JSONResponse(await read_body(request, protocol.Detokenize, intake.detokenize))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if llm.shared.stopped:  # the cause is not for those without the key
            raise ApiError(503, "The engine has stopped.")
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def live() -> Response:
        return HTMLResponse(page)

    @app.get("/pool")
    async def pool(viewer: str = "") -> Response:
        """`viewer` is the id of the page's own request."""
        llm.shared.require_running()
        snapshot = await asyncio.wrap_future(
            llm.shared.between_steps(partial(pool_view.snapshot, viewer))
        )
        return JSONResponse(snapshot | {"model": intake.names[0], "can_chat": intake.can_chat})

    async def refuse(_: Request, error: Exception) -> Response:
        return ApiError.from_exception(error).response()

    for kind in (
        ApiError,
        HTTPException,
        NoTokenAllowedError,
        QueueFullError,
        EngineStoppedError,
        Exception,
    ):
        app.add_exception_handler(kind, refuse)
    return app
