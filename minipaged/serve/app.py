"""The routes."""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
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
from minipaged.serve.caller import Caller
from minipaged.serve.errors import ApiError
from minipaged.serve.hosts import RequireHost
from minipaged.serve.intake import Intake
from minipaged.serve.live import PoolView, live_page
from minipaged.serve.load_log import LoadLog
from minipaged.serve.metrics import Metrics
from minipaged.serve.origins import RequireOrigin
from minipaged.serve.record import record_of
from minipaged.serve.reply import Reply
from minipaged.serve.request_log import RequestLog
from minipaged.serve.response_store import Stored, not_stored
from minipaged.serve.responses_input import ResponseRequest


def make_app(
    llm: AsyncLLM,
    intake: Intake,
    api_key: str | None = None,
    origins: Collection[str] = (),
    hosts: Collection[str] = (),
) -> ASGIApp:
    """These layers go around FastAPI, so that its replies of 500 pass through them too."""
    metrics = Metrics(llm, intake.names[0])
    engine = llm.shared.engine
    engine.listeners.append(LoadLog(engine).on_step)
    app: ASGIApp = _make_routes(llm, intake, metrics)
    app = RequireKey(app, api_key) if api_key else RequireHost(app, hosts)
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

    def find_response(request: Request, response_id: str) -> Stored:
        if not (stored := intake.store.find(Caller.of(request.scope).credential, response_id)):
            raise not_stored(404, response_id)
        return stored

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        handle = partial(intake.completion, caller=Caller.of(request.scope))
        return reply(request, await read_body(request, protocol.Completion, handle))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        handle = partial(intake.chat, caller=Caller.of(request.scope))
        return reply(request, await read_body(request, protocol.Chat, handle))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        handle = partial(intake.response, caller=Caller.of(request.scope))
        return Reply(llm, await read_body(request, ResponseRequest, handle))

    @app.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str, stream: str = "false") -> Response:
        if stream.lower() != "false":
            raise ApiError(400, "A stored response cannot be streamed.", "stream")
        return Response(find_response(request, response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        intake.store.delete(find_response(request, response_id).id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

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

    async def list_routes(_: Request, error: Any) -> Response:
        """For a path or a method that has no route."""
        routes = [route for route in app.routes if isinstance(route, APIRoute)]
        served = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
        refusal = ApiError(error.status_code, f"{error.detail}. This server has {served}.")
        refusal.cause = error.detail
        return refusal.response()

    async def refuse(_: Request, error: Exception) -> Response:
        return ApiError.from_exception(error).response()

    app.add_exception_handler(HTTPException, list_routes)
    for kind in (ApiError, NoTokenAllowedError, QueueFullError, EngineStoppedError, Exception):
        app.add_exception_handler(kind, refuse)
    return app
