"""The page at `/`, in Chromium."""

import shutil
import signal

import pytest
from starlette.responses import HTMLResponse

from minipaged.serve.server import serving_in_background
from support.checkpoints import edit_json
from support.harness import greedy, harsh_llm
from support.servers import gated_server, server_process, wait_until

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)></p><b>bold</b>"
LEGEND = ["Yours", "1 ref", "2 or more refs", "Cached", "Free"]


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


@pytest.fixture(scope="module")
def talker(tiny_folder, tmp_path_factory):
    """A model that never ends its turn, since its tokenizer has no end token."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("talker") / "model")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    return folder


def slow_motion(server, seconds=0.1):
    """Until the gate is set."""
    listeners = server.llm.shared.engine.listeners
    listeners[listeners.index(server.gate)] = lambda _: server.gate.wait(seconds)


def say(page, text):
    page.wait_for_selector("#send")
    page.fill("#prompt", text)
    page.keyboard.press("Enter")


def colours(page, selector):
    script = "all => all.map(each => getComputedStyle(each).backgroundColor)"
    return set(
        page.evaluate(f"selector => ({script})([...document.querySelectorAll(selector)])", selector)
    )


def test_a_key_a_chat_and_markup_that_stays_text(tiny_folder, page, expect):
    conversation = [{"role": "user", "content": MARKUP}]
    (expected,) = harsh_llm(tiny_folder).chat(conversation, greedy(256))[0].outputs
    with gated_server(tiny_folder, name=MARKUP, key="sesame") as server:
        server.gate.set()
        page.goto(server.url)
        expect(page.locator("#problem")).to_contain_text("needs its API key")
        assert page.locator("#stage .physical").count() == 0
        for wrong in ("open", "ｓｅｓａｍｅ"):
            page.fill("#key", wrong)
            page.keyboard.press("Enter")
            expect(page.locator("#problem")).to_have_text("That key was refused.")
        assert server.metric("request_refusals_total") == 2  # it does not keep trying
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text(MARKUP)
        page.fill("#prompt", MARKUP)
        page.keyboard.press("Enter")
        wait_until(lambda: page.text_content(".assistant") == expected.text)
        assert page.text_content(".user") == MARKUP
        assert page.locator("img, #log b, #model b").count() == 0


def test_a_burst_fills_the_pool_and_shows_no_strangers_text(tiny_folder, page, expect):
    with gated_server(tiny_folder, num_blocks=100) as server:
        slow_motion(server)
        stranger = server.send_only({"prompt": "xyzzy " * 9, "max_tokens": 30})
        page.goto(server.url)
        page.click("#burst")
        page.wait_for_selector("#stage .shared")
        assert page.locator("#stage .physical").count() == 100
        assert "xyzzy" not in page.content() + server.call("/pool").text
        server.gate.set()
        expect(page.locator("#outcome")).to_contain_text("768 new tokens", timeout=60_000)
        expect(page.locator("#load")).to_contain_text("0 of 100 in use")
        assert stranger.getresponse().status == 200


def test_the_viewers_blocks_stand_out_in_repeated_bursts(talker, page, expect):
    with gated_server(talker, num_blocks=128) as server:
        slow_motion(server, 0.3)
        page.goto(server.url)
        page.evaluate("for (let i = 0; i < 7; i++) document.getElementById('burst').click()")
        say(page, "x" * 20)
        expect(page.locator("#load")).to_contain_text("13 running")
        page.wait_for_selector("#stage .own")
        marked = page.evaluate(
            "[...document.querySelectorAll('#stage .own')].map(b => b.innerText)"
        )
        assert len(marked) >= 3 and all(text.endswith("yours") for text in marked)
        (own,) = colours(page, "#stage .own .stored")
        assert (
            len(others := colours(page, "#stage .held:not(.own) .stored")) > 3 and own not in others
        )
        assert page.locator("#legend strong").all_inner_texts() == [f"{name}: " for name in LEGEND]
        seen = page.text_content("#load")
        expect(page.locator("#load")).not_to_have_text(seen)  # it is still live
        server.gate.set()
        expect(page.locator("#burst")).to_be_enabled()
        expect(page.locator("#load")).to_contain_text("0 running")
        assert page.locator("#stage .own.cached").count() == (38 + 255) // 16
        page.click("#clear")
        expect(page.locator("#stage .own")).to_have_count(0)


def test_stop_keeps_the_conversation_and_scrolling_up_is_respected(talker, page, expect):
    with gated_server(talker) as server:
        slow_motion(server, 0.05)
        page.goto(server.url)
        page.fill("#prompt", "first")
        page.dblclick("#send")
        expect(page.locator(".assistant")).not_to_be_empty()
        page.click("#stop")
        expect(page.locator(".note")).to_have_text("Stopped.")
        wait_until(lambda: server.metric("request_aborts_total") == 1)
        with page.expect_request("**/chat/completions") as second:
            say(page, "a long message " * 120)
        roles = [message["role"] for message in second.value.post_data_json["messages"]]
        assert roles == ["user", "assistant", "user"]
        answer = page.locator(".assistant").last
        expect(answer).to_be_in_viewport()
        assert page.evaluate("log.scrollTop") > 0
        page.evaluate("log.scrollTop = 0")
        before = len(answer.text_content())
        wait_until(lambda: len(answer.text_content()) > before + 5)
        assert page.evaluate("log.scrollTop") == 0


def test_a_cut_answer_and_a_full_conversation_say_so_in_view(talker, page, expect):
    page.set_viewport_size({"width": 1000, "height": 400})
    with gated_server(talker, num_blocks=60) as server:
        server.gate.set()
        page.goto(server.url)
        say(page, "Hi")
        expect(page.locator(".note")).to_contain_text("cuts answers at 256 tokens")
        say(page, long := "more " * 190)
        error = page.locator(".error")
        expect(error).to_contain_text("conversation has grown longer than this server allows")
        expect(error).to_be_in_viewport()
        assert page.evaluate("log.scrollTop") > 0 and page.input_value("#prompt") == long
        error.get_by_role("button", name="Clear").click()
        expect(page.locator("#log p")).to_have_count(0)
        say(page, long[:900])  # it fits, but the answer does not
        expect(error).to_contain_text("The answer stops here")
        assert "num_blocks" not in page.inner_text("body")


@pytest.mark.posix
def test_a_frozen_server_and_a_stopped_one(talker, page, expect):
    problem, picture = page.locator("#problem"), page.locator("#picture")
    with server_process(talker) as server:
        busy = server.send_only({"prompt": "a", "n": 128, "max_tokens": 2000})
        page.goto(server.url)
        expect(page.locator("#load")).to_contain_text("128 running")
        server.process.send_signal(signal.SIGSTOP)
        expect(problem).to_contain_text("not answering")
        expect(picture).to_have_css("opacity", "0.3")
        assert "running" not in page.text_content("#load")
        server.process.send_signal(signal.SIGCONT)
        expect(picture).to_have_css("opacity", "1")
        server.process.kill()
        busy.close()
        expect(problem).to_contain_text("cannot be reached")
        expect(picture).to_have_css("opacity", "0.3")
        say(page, "Hello?")
        expect(page.locator(".error")).to_contain_text("cannot be reached")
        assert "fetch" not in page.inner_text("body")


@pytest.mark.parametrize(("width", "height"), [(375, 667), (844, 390), (1280, 720)])
def test_the_chat_and_the_whole_pool_are_on_screen_in_either_theme(
    talker, page, expect, width, height
):
    page.set_viewport_size({"width": width, "height": height})
    with gated_server(talker) as server:
        page.goto(server.url)
        expect(page.locator("#stage .physical")).to_have_count(128)
        for part in ("#prompt", "#burst", "#stage .physical:last-child"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert colours(page, "body, .physical") == {"rgb(255, 255, 255)"}
        page.emulate_media(color_scheme="dark")
        assert colours(page, "body, .physical") == {"rgb(22, 24, 28)"}


@pytest.mark.parametrize("is_allowed", [False, True])
def test_what_another_sites_page_can_do(talker, page, is_allowed):
    script = """async url => {
        const request = {method: "POST", body: JSON.stringify({prompt: "a", max_tokens: 1})};
        await fetch(url, {...request, mode: "no-cors"});
        const headers = {"Content-Type": "application/json"};
        const reply = await fetch(url, {...request, headers}).catch(() => null);
        return reply?.headers.get("X-Request-Id");
    }"""
    with (
        serving_in_background(HTMLResponse("another site")) as site,
        gated_server(talker, origins=[site] * is_allowed) as server,
    ):
        server.gate.set()
        page.goto(site)
        assert bool(page.evaluate(script, f"{server.url}/v1/completions")) == is_allowed
        assert server.metric("prompt_tokens_total") == (4 if is_allowed else 0)
