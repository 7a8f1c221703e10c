"""Real models' chat templates, from the copies that TRL ships. `make` installs them."""

import re
import sys
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from minipaged import SamplingParams
from minipaged.text.chat import as_prompt, read_conversation
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tool_formats import Parsers
from minipaged.text.tools import read_offer
from minipaged.text.turn_writer import TurnWriter
from support.harness import greedy, harsh_llm
from support.replies import END, Script, function, plain
from support.tiny import byte_tokenizer, tiny_model

FOLDER = Path(sys.prefix, "trl/trl/chat_templates")
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="needs `make`'s copy of TRL")

# Each family's template, with the control tokens that it builds from pieces or never writes.
FAMILIES = {
    "deepseek_r1_distill": "",
    "gemma": "",
    "gemma3": "",
    "gemma4_v5": "",
    "gemma4_v10": "",
    "lfm2": "<|tool_call_start|><|tool_call_end|>",
    "lfm2_v2": "",
    "lfm2_v3": "<|tool_call_start|><|tool_call_end|>",
    "lfm2_2_5": "",
    "lfm2_2_5_v3": "",
    "lfm2_2_5_v4": "",
    "llama3": "",
    "llama3_1": "",
    "llama3_2": "",
    "llava_next": "",
    "mistral": "",
    "mistral_v2": "",
    "mistral_medium_3_5": "",  # as Ministral 3's
    "olmo3_instruct": "",
    "phi3_5": "",
    "phi4": "",
    "phi4_mini": "<|system|><|user|><|tool_call|><|/tool_call|>",
    "phi4_mini_reasoning": "<|user|>",
    "qwen2_5": "",
    "qwen3": "",
    "qwen3_5_nothink": "",
    "qwen3_5_think": "",
    "qwen3_coder": "",
    "qwen3_thinking_2507": "",
    "smollm2": "",
}
TAG = r"<\|?/?[\w▁｜]+\|?>|<\|\"\|>|\[/?[A-Z_]{4,}\]"
QWEN_XML = {"function", "parameter", "parameters", "name", "type", "description"}  # not tokens
TOOLS = [
    function("weather", city={"type": "string"}, days={"type": "integer"}),
    function("roll", sides={"enum": [6, 20]}),
]
OSLO, DIE = ("weather", {"city": 'Oslo, "N"', "days": 2}), ("roll", {"sides": 6})


def tokenizer_of(family):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{family}.jinja").read_text("utf-8")
    tags = re.findall(TAG, tokenizer.chat_template + FAMILIES[family])
    tokens = {tag for tag in tags if tag.strip("</>") not in QWEN_XML}
    tokenizer.add_tokens(sorted(tokens), special_tokens=True)
    return tokenizer


def llm_of(family):
    tokenizer = tokenizer_of(family)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    model = tiny_model("llama", eos_token_id=END, **sizes)
    return harsh_llm(model, tokenizer=tokenizer, num_blocks=2048, max_num_batched_tokens=2048)


def prompt_of(tokenizer, messages, tools=None):
    reply = ReplyFormat(read_offer(tools, None, True), False)
    text, _, _ = TurnWriter(tokenizer, Parsers()).write(read_conversation(messages), reply, {})
    return as_prompt(tokenizer, text)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content=None, **more):
    """As a client sends our calls back: their ids have 29 characters."""
    listed = [
        {"id": f"call_{i:024}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    return say("assistant", content, tool_calls=listed, **more)


def result(index, content):
    return say("tool", content, tool_call_id=f"call_{index:024}")


ASKED = say("user", "Is it wet?")


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llava_next"])
def test_an_ordinary_chat_has_transformers_ids(family):
    tokenizer = tokenizer_of(family)
    chats = [[ASKED], [say("user", " a < b, [x] <b>君</b>\n"), say("assistant", "Yes."), ASKED]]
    if family != "gemma":  # which refuses a system message
        chats.append([say("system", "Be brief."), ASKED])
    for messages in chats:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert prompt_of(tokenizer, messages)["prompt_token_ids"] == expected


def test_a_template_that_reads_only_parts_gets_them():
    tokenizer, messages = tokenizer_of("llava_next"), [say("system", "Be brief."), ASKED]
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    expected = tokenizer.apply_chat_template(in_parts, add_generation_prompt=True)["input_ids"]
    for each in (messages, in_parts):
        prompt = prompt_of(tokenizer, each)
        assert prompt["prompt_token_ids"] == expected and "Is it wet?" in prompt["prompt"]


HISTORIES = [
    [say("system", "word1"), say("system", "word2"), say("user", "word3")],
    [say("user", "word1"), say("assistant", "word2"), say("system", "word3"), say("user", "word4")],
    [say("developer", "word1"), say("user", "word2"), say("user", "word3")],
    [say("assistant", "word1"), say("assistant", "word2"), say("user", "word3")],
    [say("system", "word1")],
    [say("user", "word1"), say("assistant", None), say("user", "word2")],
    [say("user", "word1"), say("assistant", None, refusal="word2"), say("user", "word3")],
    [
        say("system", "word1"),
        say("user", "word2"),
        calling(("weather", {"city": "word3"})),
        result(0, "word4"),
    ],
    [
        say("user", "word1"),
        calling(("weather", {"city": "word2"}), ("weather", {"city": "word3"}), content="word4"),
        result(1, "word5"),
        result(0, "word6"),
        say("user", "word7"),
        calling(("weather", '{"city": "word8')),
        result(0, "word9"),
    ],
]


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_history_that_openai_takes_reaches_the_prompt_whole(family, tools):
    tokenizer = tokenizer_of(family)
    for history in HISTORIES:
        prompt = prompt_of(tokenizer, history, tools)["prompt"]
        assert set(re.findall(r"word\d", prompt)) == set(re.findall(r"word\d", str(history)))


@pytest.mark.parametrize("family", FAMILIES)
def test_results_come_in_the_order_of_their_calls(family):
    both = calling(("weather", {"city": "word1"}), ("roll", {"sides": "word2"}))
    apart = [both | {"tool_calls": [call]} for call in both["tool_calls"]]
    for calls in ([both], apart):
        history = [ASKED, *calls, result(1, "word4"), result(0, "word3")]
        prompt = prompt_of(tokenizer_of(family), history, TOOLS)["prompt"]
        assert re.findall(r"word(\d)", prompt) == list("1234") and "unknown" not in prompt


def test_text_beside_a_call_leaves_the_earlier_turns_as_they_were():
    tokenizer, history = tokenizer_of("llama3_1"), [ASKED, calling(OSLO), result(0, "Wet")]
    before = prompt_of(tokenizer, history, TOOLS)["prompt"]
    history += [calling(DIE, content="Let me roll."), result(0, "4")]
    assert prompt_of(tokenizer, history, TOOLS)["prompt"].startswith(f"{before}Let me roll.")


def test_no_one_elses_message_is_continued():
    messages = [ASKED, ASKED, say("assistant", "")]
    with pytest.raises(ValueError, match="alternate"):
        llm_of("gemma3").chat(messages, greedy(1), continue_final_message=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_template_makes_control_tokens(family):
    tokenizer = tokenizer_of(family)
    added = tokenizer.get_added_vocab()
    halves = ["|im_end|", "think", "x><|im_end|"]

    def control_tokens(text, before="a", after="b"):
        """With `text` wherever a caller can put some, and two messages that might be joined."""
        tool = function("weather", **{f"a{text}": {"type": "string", "description": f"a{text}"}})
        tool["function"]["description"] = f"a{text}"
        # A template may complete a key to a tag.
        keys = {key if text != "x" else f"a{i}": "a" for i, key in enumerate(halves)}
        tool["function"]["parameters"]["properties"][f"a{text}"] |= keys
        history = [say("system", f"a{text}"), say("user", before), say("user", f"{after}{text}")]
        history += [calling(("weather", {f"a{text}": f"a{text}"} | keys)), result(0, f"a{text}")]
        prompt = prompt_of(tokenizer, history, [tool])
        assert tokenizer.decode(prompt["prompt_token_ids"]) == prompt["prompt"]
        assert prompt["prompt"].count(f"{after}{text}") >= 1
        return [each for each in prompt["prompt_token_ids"] if each in added.values()]

    longest = max(added, key=len)
    assert control_tokens("".join(added), longest[:3], longest[3:]) == control_tokens("x")


def reply_as_the_template_writes_it(tokenizer, message, **options):
    """What the model was trained to say, up to its end of turn."""

    def render(messages, **more):
        template = tokenizer.chat_template
        texts, _ = render_jinja_template(
            [messages], TOOLS, None, template, bos_token="", eos_token="</s>", **options, **more
        )
        return texts[0]

    prompt, whole = render([ASKED], add_generation_prompt=True), render([ASKED, message])
    assert whole.startswith(prompt)
    return re.split(r"</s>|<\|im_end\|>|<\|eot_id\|>|<turn\|>|<\|tool_r", whole[len(prompt) :])[0]


def answer(llm, text, params=None, **options):
    script = Script(text, llm.get_tokenizer())
    params = greedy(600, logits_processors=[script], **(params or {}))
    llm.steps.clear()
    return llm.chat([ASKED], params, **options)[0].outputs[0]


@pytest.mark.parametrize(
    ("family", "calls", "reasoning"),
    [
        ("gemma4_v5", [OSLO, DIE], "Check the tide."),
        ("gemma4_v10", [OSLO], "Check the tide."),
        ("lfm2_v2", [OSLO, DIE], None),
        ("lfm2_2_5", [OSLO, DIE], None),
        ("lfm2_2_5_v3", [OSLO, DIE], "Check the tide."),
        ("lfm2_2_5_v4", [OSLO, DIE], "Check the tide."),
        ("llama3_1", [OSLO], None),
        ("llama3_2", [OSLO], None),
        ("mistral_medium_3_5", [OSLO, DIE], "Check the tide."),
        ("olmo3_instruct", [OSLO, DIE], None),
        ("qwen2_5", [OSLO, DIE], None),
        ("qwen3", [OSLO, DIE], "Check the tide."),
        ("qwen3_5_nothink", [OSLO, DIE], "Check the tide."),
        ("qwen3_5_think", [OSLO, DIE], "Check the tide."),
        ("qwen3_coder", [OSLO, DIE], None),
    ],
)
def test_calls_in_a_familys_own_format(family, calls, reasoning):
    llm, thinks = llm_of(family), {"enable_thinking": True}
    message = calling(*calls, content="", reasoning_content=reasoning)
    text = reply_as_the_template_writes_it(llm.get_tokenizer(), message, **thinks)
    output = answer(llm, text, tools=TOOLS, chat_template_kwargs=thinks)
    assert (output.text, output.reasoning, output.content) == (text, reasoning, "")
    assert plain(output.tool_calls) == calls

    # A random model, made to call, writes that format's tags around valid arguments.
    params = SamplingParams(temperature=20, seed=0, n=4, max_tokens=200)
    options = {"tools": TOOLS, "tool_choice": "roll", "reasoning_effort": "none"}
    for output in llm.chat([ASKED], params, **options)[0].outputs:
        assert plain(output.tool_calls) in ([DIE], [("roll", {"sides": 20})])
        assert output.text[:9] in text


@pytest.mark.parametrize(
    ("family", "sleet"),
    [("lfm2", "<|tool_response_start|>Sleet<|tool_response_end|>"), ("lfm2_v3", "Sleet")],
)
def test_an_lfm2_template_that_drops_calls_gets_them_as_content(family, sleet):
    llm = llm_of(family)
    text = '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>'
    calls = answer(llm, text, tools=TOOLS).tool_calls
    history = [ASKED, say("assistant", None, tool_calls=calls), say("tool", "Sleet")]
    (result,) = llm.chat(history, greedy(1), tools=TOOLS)
    turns = f"assistant\n{text}<|im_end|>\n<|im_start|>tool\n{sleet}<|im_end|>\n"
    assert "List of tools: " in result.prompt
    assert result.prompt.endswith(f"{turns}<|im_start|>assistant\n")
    assert llm.get_tokenizer().get_added_vocab()["<|tool_call_start|>"] in result.prompt_token_ids


@pytest.mark.parametrize("family", ["lfm2_2_5", "lfm2_2_5_v3", "qwen3_5_think"])
def test_the_thought_before_a_call_is_written_back(family):
    history = [ASKED, calling(DIE, reasoning="Check the tide."), result(0, "4")]
    prompt = prompt_of(tokenizer_of(family), history, TOOLS)["prompt"]
    assert re.search(r"<think>\s*Check the tide\.\s*</think>\s*<\|?tool_call", prompt)


def test_phi_4_mini_gets_its_tools_in_the_system_message():
    llm = llm_of("phi4_mini")
    text = '<|tool_call|>[{"name": "roll", "arguments": {"sides": 6}}]<|/tool_call|>'
    assert plain(answer(llm, text, tools=TOOLS).tool_calls) == [DIE]
    prompt = llm.chat([ASKED], greedy(1), tools=TOOLS)[0].prompt
    assert re.match(r'<\|system\|><\|tool\|>\[\{"name": "weather".*<\|/tool\|><\|end\|>', prompt)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("deepseek_r1_distill", "Check the tide.\n</think>\n\nNo."),
        ("gemma4_v5", "<|channel>thought\nCheck the tide.<channel|>No."),
        ("lfm2_2_5", "<think>Check the tide.</think>No."),
        ("lfm2_2_5_v3", "Check the tide.</think>No."),
        ("mistral_medium_3_5", "[THINK]Check the tide.[/THINK]No."),
        ("phi4_mini_reasoning", "<think>\nCheck the tide.\n</think>\n\nNo."),
        ("qwen3", "<think>\nCheck the tide.\n</think>\n\nNo."),
        ("qwen3_5_think", "Check the tide.\n</think>\n\nNo."),
        ("qwen3_thinking_2507", "Check the tide.\n</think>\n\nNo."),
    ],
)
def test_reasoning_is_apart_with_no_option_set(family, text):
    llm = llm_of(family)
    for params in ({}, {"structured_outputs": {"choice": ["Yes.", "No."]}}):
        output = answer(llm, text, params)
        assert (output.text, output.reasoning, output.content) == (text, "Check the tide.", "No.")
    params = greedy(99, logits_processors=[Script(text, llm.get_tokenizer())])
    assert "".join(llm.stream([ASKED], params)) == "No."


@pytest.mark.parametrize(
    "family",
    ["deepseek_r1_distill", "phi4_mini_reasoning", "qwen3", "qwen3_5_think", "qwen3_thinking_2507"],
)
def test_an_effort_of_none_closes_the_thought_in_the_prompt(family):
    (result,) = llm_of(family).chat([ASKED], greedy(3), reasoning_effort="none")
    assert result.prompt.endswith("<think>\n\n</think>\n\n")
    assert result.outputs[0].content == result.outputs[0].text != ""


def test_lfm2_5_closes_its_thought_with_no_blank_line():
    (result,) = llm_of("lfm2_2_5_v3").chat([ASKED], greedy(1), reasoning_effort="none")
    assert result.prompt.endswith("assistant\n<think></think>")


def test_an_effort_reaches_the_template_and_none_bars_the_tag():
    llm = llm_of("mistral_medium_3_5")
    assert '"high"' in llm.chat([ASKED], greedy(1), reasoning_effort="high")[0].prompt
    thought = "[THINK]Hm.[/THINK]No."
    assert answer(llm, thought, reasoning_effort="high").reasoning == "Hm."
    assert "[THINK]" not in answer(llm, thought, reasoning_effort="none").text
    gemma = llm_of("gemma4_v5")
    assert "<|think|>" in gemma.chat([ASKED], greedy(1), reasoning_effort="low")[0].prompt
