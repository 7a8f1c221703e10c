"""Who may call a server without a key, and what one caller can learn of another."""

import json
import socket
import uuid

import pytest

from minipaged.serve.caller import Caller, cache_salt
from minipaged.serve.protocol import Completion
from support.servers import gated_server

ROUTES = ["completions", "chat/completions", "responses"]


@pytest.fixture(scope="module")
def server(tiny_folder):
    with gated_server(tiny_folder, hosts=["mine.example", "*.team.example"]) as server:
        server.gate.set()
        yield server


@pytest.fixture(params=ROUTES)
def cached(request, server):
    """How many tokens of a prompt that only this test sends were in the cache."""
    route, opening = request.param, uuid.uuid4().hex

    def cached(ending="", headers=None, **fields):
        text = f"{opening} has the PIN {ending}, and then a block more."
        body = {
            "completions": {"prompt": text, "max_tokens": 1},
            "chat/completions": {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
            "responses": {"input": text, "max_output_tokens": 1},
        }[route]
        usage = json.loads(server.call(f"/v1/{route}", body | fields, headers).text)["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"]

    return cached


@pytest.mark.parametrize(
    "who",
    [
        lambda name: {"user": name},
        lambda name: {"user": "one app", "safety_identifier": name},
        lambda name: {"headers": {"Authorization": f"Bearer {name}"}},
        lambda name: {"headers": {"X-Forwarded-For": f"192.0.2.{len(name)}"}},
    ],
    ids=["user", "safety_identifier", "credential", "address"],
)
def test_a_right_guess_at_anothers_prompt_looks_like_a_wrong_one(cached, who):
    assert cached("4711", **who("ann")) == 0
    first, right, wrong = (cached(pin, **who("mallory")) for pin in ("1111", "4711", "9999"))
    assert first == 0 and right == wrong
    assert cached("4711", **who("ann")) > right


def test_callers_who_send_the_same_salt_share(cached):
    salts = ["a", "b", None, "a", None]
    assert [cached(cache_salt=salt) > 0 for salt in salts] == [False] * 3 + [True] * 2
    assert cached(cache_salt="a", user="bo", headers={"Authorization": "Bearer other"}) > 0


@pytest.mark.parametrize("route", ROUTES)
def test_a_salt_is_not_empty(server, route):
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in route else {}
    reply = server.call(f"/v1/{route}", prompt | {"cache_salt": ""})
    assert reply.status == 400 and "cache_salt: String" in reply.text


def test_no_chosen_salt_or_claimed_address_gives_anothers_default():
    def salt(address, *headers, **fields):
        caller = Caller.of({"client": (address, 1), "headers": list(headers)})
        return cache_salt(Completion(prompt="a", **fields), caller)

    victims = salt("192.0.2.1")
    assert victims == salt("192.0.2.1") != salt("192.0.2.2")
    for guess in (victims, victims.partition(":")[2]):
        assert salt("192.0.2.2", cache_salt=guess) != victims
    # Uvicorn believes this header from loopback, and puts it in the place of the address.
    assert salt("192.0.2.1", (b"x-forwarded-for", b"192.0.2.1")) != victims


def test_a_callers_next_turn_hits_the_cache(server):
    chat, options = server.client().chat.completions.create, {"max_tokens": 2, "user": "ann"}
    messages = [{"role": "user", "content": "A first turn that fills a few blocks of the pool."}]
    first = chat(model="tiny", messages=messages, **options)
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    second = server.client().chat.completions.create(model="tiny", messages=messages, **options)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens // 16 * 16


@pytest.mark.parametrize(
    "host",
    ["other.example", "localhost.other.example:8000", "127.0.0.1.other.example", "[other]", ""],
)
def test_a_server_without_a_key_refuses_other_names(server, host):
    for path, body in [("/", None), ("/pool", None), ("/v1/completions", {"prompt": "a"})]:
        reply = server.call(path, body, {"Host": host})
        assert reply.status == 400
        assert "--allowed-hosts" in reply.text and "--api-key" in reply.text
    assert server.call("/health", headers={"Host": host}).status == 200


def test_addresses_local_names_and_listed_names_are_answered(server):
    hosts = ["127.0.0.1", "192.0.2.7:80", "[::1]:8000", "[2001:db8::1]", "localhost:9"]
    hosts += ["app.localhost", "host.docker.internal:8000", socket.gethostname()]
    hosts += ["mine.example:8000", "a.team.example"]
    assert [h for h in hosts if server.call("/v1/models", None, {"Host": h}).status != 200] == []


def test_a_server_with_a_key_answers_to_any_name(tiny_folder):
    with gated_server(tiny_folder, key="sesame") as server:
        assert server.call("/v1/models", headers={"Host": "other.example"}).status == 200
