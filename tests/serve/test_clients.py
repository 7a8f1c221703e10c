"""Agent frameworks at their defaults, against a real server: `make test-clients`.

The model has to choose its own calls, so this takes SmolLM2-1.7B, and is not part of CI.
"""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from support.servers import server_process

pytestmark = pytest.mark.clients

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXT = "Extract the person from this text: Maria is 34 years old."
QUESTION = "What is the weather in Oslo?"
NO_TRACING = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    # LiteLLM would download each of these.
    **{
        f"LITELLM_LOCAL_{name}": "True"
        for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
    },
}


class Person(pydantic.BaseModel):
    name: str
    age: int


MARIA = Person(name="Maria", age=34)


@pytest.fixture(scope="module")
def server():
    with server_process(MODEL, "--num-blocks", 256) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(autouse=True)
def only_our_server(server, monkeypatch):
    settings = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
    for name, value in (NO_TRACING | settings).items():
        monkeypatch.setenv(name, value)
    look_up, others = socket.getaddrinfo, []

    def look_up_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError("This test allows only loopback.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield
    assert others == []


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.cities.append(city)
        return "Sleet, 2 C"

    get_weather.cities = []
    return get_weather


def assert_used(get_weather, answer):
    assert get_weather.cities == ["Oslo"] and "sleet" in answer.lower()


def test_langchain_extracts():
    from langchain_openai import ChatOpenAI

    assert ChatOpenAI(model="tiny").with_structured_output(Person).invoke(TEXT) == MARIA


def test_langchain_uses_a_tool(get_weather):
    from langchain.agents import create_agent

    result = create_agent("openai:tiny", [get_weather]).invoke({"messages": [("user", QUESTION)]})
    assert_used(get_weather, result["messages"][-1].text)


def test_pydantic_ai_extracts():
    from pydantic_ai import Agent

    assert Agent("openai:tiny", output_type=Person).run_sync(TEXT).output == MARIA


def test_pydantic_ai_uses_a_tool(get_weather):
    from pydantic_ai import Agent

    assert_used(get_weather, Agent("openai:tiny", tools=[get_weather]).run_sync(QUESTION).output)


def test_pydantic_ai_streams_a_tool_loop(get_weather):
    from pydantic_ai import Agent

    result = Agent("openai:tiny", tools=[get_weather]).run_stream_sync(QUESTION)
    assert_used(get_weather, "".join(result.stream_text(delta=True)))


def test_the_agents_sdk_extracts():
    from agents import Agent, Runner

    assert Runner.run_sync(Agent("a", model="tiny", output_type=Person), TEXT).final_output == MARIA


def test_the_agents_sdk_uses_a_tool(get_weather):
    from agents import Agent, Runner, function_tool

    agent = Agent("a", model="tiny", tools=[function_tool(get_weather)])
    assert_used(get_weather, Runner.run_sync(agent, QUESTION).final_output)


def run_ai_sdk(*arguments):
    """Node finds the packages of a script on its standard input from the current folder."""
    script = Path(__file__).with_name("ai_sdk.mjs").read_text("utf-8")
    command, installed = ["node", "--input-type=module", "-"], Path(sys.prefix, "ai-sdk")
    run = subprocess.run(
        [*command, *arguments], input=script, cwd=installed, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("mode", ["whole", "streamed"])
def test_vercels_ai_sdk_holds_two_turns(mode):
    """Only the model's first answer has the city, and the SDK sends back only that answer's id."""
    questions = ["What is the capital of Norway?", "Repeat your last answer, word for word."]
    run = run_ai_sdk(mode, "no tools", *questions)
    assert ["Oslo" in answer for answer in run["answers"]] == [True, True]
    assert "item_reference" in run["itemTypes"]


@pytest.mark.parametrize("mode", ["whole", "streamed"])
def test_vercels_ai_sdk_uses_a_tool_and_goes_on(mode):
    run = run_ai_sdk(mode, "tools", QUESTION, "Thank you.")
    assert run["cities"][:1] == ["Oslo"] and "sleet" in run["answers"][0].lower()
    assert run["answers"][1] and {"item_reference", "function_call_output"} <= {*run["itemTypes"]}


TOO_LONG = ["word " * 5000, "word " * 100_000]  # for the pool; and too long even to tokenise


@pytest.mark.parametrize("text", TOO_LONG, ids=len)
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_knows_a_prompt_that_is_too_long(text, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", use_responses_api=use_responses_api)
    for ask in (model.invoke, lambda text: list(model.stream(text))):
        with pytest.raises(ContextOverflowError):
            ask(text)


@pytest.mark.parametrize("text", TOO_LONG, ids=len)
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_knows_a_prompt_that_is_too_long(server, text, provider):
    import litellm

    litellm.telemetry = False
    options = {"model": f"{provider}/tiny", "api_base": f"{server.url}/v1", "max_tokens": 4}
    hello = [{"role": "user", "content": "Hi"}]
    answer = litellm.completion(messages=hello, **options).choices[0].message
    replayed = [*hello, answer.model_dump(), {"role": "user", "content": text}]
    for stream in (False, True):
        with pytest.raises(litellm.ContextWindowExceededError):
            list(litellm.completion(messages=replayed, stream=stream, **options))
