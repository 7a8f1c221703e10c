"""The page at `/`, in Chromium."""

import pytest

from harness import greedy, harsh_llm
from servers import gated_server, server_process, wait_until

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)></p><b>bold</b>"


def test_a_key_a_chat_and_markup_that_stays_text(tiny_folder, page):
    from playwright.sync_api import expect

    conversation = [{"role": "user", "content": MARKUP}]
    (expected,) = harsh_llm(tiny_folder).chat(conversation, greedy(256))[0].outputs
    with server_process(tiny_folder, "--served-model-name", MARKUP, key="sesame") as server:
        page.goto(server.url)
        expect(page.locator("#problem")).to_contain_text("needs its API key")
        assert page.locator(".physical").count() == 0
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("tiny")
        page.fill("#prompt", MARKUP)
        page.keyboard.press("Enter")
        wait_until(lambda: page.text_content(".assistant") == expected.text)
        assert page.text_content(".user") == MARKUP
        assert page.locator("img, b").count() == 0


def test_a_burst_fills_the_pool_and_shows_no_strangers_text(tiny_folder, page):
    from playwright.sync_api import expect

    with gated_server(tiny_folder, num_blocks=100) as server:
        listeners = server.llm.shared.engine.listeners
        listeners[listeners.index(server.gate)] = lambda _: server.gate.wait(0.1)  # slow motion
        stranger = server.send_only({"prompt": "xyzzy " * 9, "max_tokens": 30})
        page.goto(server.url)
        page.click("#burst")
        page.wait_for_selector(".physical.shared")
        assert page.locator(".physical").count() == 100 and page.locator(".slot.stored").count()
        assert "xyzzy" not in page.content() + server.call("/pool").text
        server.gate.set()
        expect(page.locator("#outcome")).to_contain_text("768 new tokens", timeout=60_000)
        expect(page.locator("#load")).to_contain_text("0 of 100 blocks held")
        assert stranger.getresponse().status == 200
