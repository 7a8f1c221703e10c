"""`minipaged serve`."""

import logging
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from minipaged import checks
from minipaged.cli.console import start_server_log
from minipaged.cli.options import MODEL_HELP, engine_flags
from minipaged.cli.speculation import open_description, with_default_speculation
from minipaged.cli.tls import tls_flags
from minipaged.config import DEFAULT_MODEL, EngineConfig

logger = logging.getLogger("minipaged")

KEY_VARIABLE = "MINIPAGED_API_KEY"
LOG_LEVELS = ("debug", "info", "warning", "error")
SERVE_EXTRA = ("fastapi", "uvicorn", "pydantic", "prometheus_client")


@engine_flags(with_parsers=True)
@tls_flags
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=f"Clients must send it. Better: set {KEY_VARIABLE}.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What clients call the model. May be repeated.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja template, or its file, in place of the model's.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int, typer.Option(min=0, help="With so many waiting, newcomers get 429.")
    ] = 1024,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that answers get to finish after SIGTERM.")
    ] = 60,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(help="Sites whose pages may call the server, or *. May be repeated."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(help="More names that a server without a key answers to. May be repeated."),
    ] = None,
    log_level: Annotated[str, typer.Option(help=f"One of {', '.join(LOG_LEVELS)}.")] = "info",
    *,
    tls: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    EngineConfig(**engine)
    checks.one_of("--log-level", log_level.lower(), LOG_LEVELS)
    api_key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("The API key must be ASCII, without spaces, and not empty.")
    template = _read_template(chat_template)
    if missing := [name for name in SERVE_EXTRA if not find_spec(name)]:
        raise ValueError(f'The server needs {missing[0]}. In the clone: pip install ".[serve]"')

    from minipaged.serve import server

    server.check_tls(tls)
    with server.bind(host, port) as listener:
        start_server_log(log_level)
        if not api_key and not server.is_loopback(listener):
            logger.warning(f"There is no API key: anyone who can reach {host} may use this model.")
        from minipaged.api.async_llm import AsyncLLM
        from minipaged.serve.app import make_app
        from minipaged.serve.hosts import read_hosts
        from minipaged.serve.intake import Intake
        from minipaged.serve.origins import read_origins
        from minipaged.serve.protocol import Tokenize

        origins = read_origins(allowed_origins or [])
        hosts = [*read_hosts(allowed_hosts or []), host.lower().strip("*")]
        if tls:  # a browser has checked the name against the certificate
            hosts.append("*")
        if "*" in origins and not api_key:
            logger.warning("There is no API key: any web page that you open may use this model.")
        description = open_description(model, engine)
        engine = with_default_speculation(description, engine)
        llm = AsyncLLM(description, max_num_queued_reqs=max_num_queued_reqs, **engine)
        try:
            intake = Intake(llm.validator, served_model_name or [model], template)
            if template:  # a broken one should stop the server, not every client
                hello = [{"role": "user", "content": "Hi"}]
                intake.tokenize(Tokenize.from_fields({"messages": hello}))
            with suppress(ValueError):  # if this fails, requests with a constraint are told why
                llm.validator.grammars.vocabulary()  # now, since it would pause every stream
            app = make_app(llm, intake, api_key, origins, hosts)
            server.serve_until_stopped(app, listener, shutdown_timeout, llm, tls)
        finally:
            llm.close()
        if llm.has_failed:  # the log has the cause
            raise typer.Exit(2)


def _read_template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    if not Path(given).is_file():
        checks.reject("--chat-template", "a Jinja template or the path of one", given)
    from minipaged.batch.text_files import check_text

    template = Path(given).read_text(check_text(Path(given)))
    if "{" not in template:
        raise ValueError(f"{given} holds no Jinja template.")
    return template
