"""Tool calls and reasoning in the library."""

import json
import random
import re

import jsonschema
import pytest

from minipaged import SamplingParams
from minipaged.config import REASONING_PARSERS, TOOL_CALL_PARSERS
from minipaged.text import call_splitter
from minipaged.text.reasoning import TAGS, Thinking
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import parser_for
from minipaged.text.tool_formats import FORMATS
from minipaged.text.tools import read_offer
from support.harness import greedy, harsh_llm
from support.replies import END, TEMPLATES, Script, function, plain, tools
from support.tiny import byte_tokenizer, tiny_model

QUESTION = [{"role": "user", "content": "Hi"}]
OSLO, DIE = ("weather", {"city": "Oslo"}), ("roll", {"sides": 6})
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools()}
HERMES = FORMATS["hermes"].write


def make_llm(tokenizer=None, **options):
    model = tiny_model("llama", eos_token_id=END, max_position_embeddings=2048)
    return harsh_llm(model, tokenizer=tokenizer or byte_tokenizer(), num_blocks=512, **options)


@pytest.fixture(scope="module")
def llm():
    return make_llm()


def chat(llm, params, template="hermes", messages=QUESTION, **options):
    llm.steps.clear()
    return llm.chat(messages, params, chat_template=TEMPLATES[template], **options)[0]


def saying(llm, text, template="hermes", constraint=None, max_tokens=300, **options):
    script = Script(text, llm.get_tokenizer())
    params = greedy(max_tokens, logits_processors=[script], structured_outputs=constraint)
    return chat(llm, params, template, **options).outputs[0]


def read(pieces, reply):
    parser = parser_for(reply)
    deltas = [parser.feed(piece, None) for piece in pieces[:-1]] + [parser.feed(pieces[-1], "stop")]
    reasoning, content = ("".join(vars(d)[key] for d in deltas) for key in ("reasoning", "content"))
    return reasoning, content, plain(call for delta in deltas for call in delta.tool_calls)


def reply_in(form, thinking=Thinking.OPTIONAL):
    return ReplyFormat(read_offer(tools(), "auto", True), False, thinking, FORMATS[form])


def as_enforced(form, calls):
    """As a grammar writes them: the arguments are JSON."""
    return FORMATS[form]._replace(write_call=None).write(calls)


def assert_reads(text, reply, expected):
    """Whole, cut in two at every point, and a character at a time."""
    for pieces in [[text], [*text, ""], *([text[:i], text[i:]] for i in range(len(text) + 1))]:
        assert read(pieces, reply) == expected, pieces


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"a": {"n": 7}},
        {"a": '</tool_call>"\\'},
        {"a": "<tool_call><think>君🦊\n"},
        {"a": '<tool_call|><|"|><|/tool_call|>[TOOL_CALLS]</function><parameter='},
    ],
)
def test_a_call_reads_the_same_wherever_it_is_cut(form, arguments):
    calls = [("weather", arguments), DIE]
    assert_reads(FORMATS[form].write(calls), reply_in(form), ("", "", calls))


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("hermes", f"One. {HERMES([OSLO])} Two.{HERMES([DIE])}\n", ("", "One.  Two.", [OSLO, DIE])),
        ("hermes", f"<think>\nHm.\n</think>\n\n{HERMES([OSLO])}", ("Hm.", "", [OSLO])),
        ("hermes", f"<think>{HERMES([DIE])}</think>No.", (HERMES([DIE]), "No.", [])),
        ("hermes", HERMES([OSLO]).removesuffix("</tool_call>"), ("", "", [OSLO])),
        ("hermes", "<think>Never done", ("Never done", "", [])),
        ("smollm2", "<tool_call>[]</tool_call>", ("", "", [])),
        (
            "lfm2",
            "<|tool_call_start|>[roll(sides=6)]<|tool_call_end|>It's rolling.",
            ("", "It's rolling.", [DIE]),
        ),
        (
            "olmo3",
            'So.<function_calls>\n  weather(city="Oslo")\n  roll(sides=6)\n</function_calls>',
            ("", "So.", [OSLO, DIE]),
        ),
        ("pythonic", "<|python_tag|>[weather(city='Oslo'), roll(sides=6)]", ("", "", [OSLO, DIE])),
        ("mistral", 'So.[TOOL_CALLS]roll[CALL_ID]a1b2c3d4e[ARGS]{"sides": 6}', ("", "So.", [DIE])),
        (
            "mistral_nemo",
            '[TOOL_CALLS] [{"name": "roll", "arguments": {"sides": 6}, "id": "a1b2c3d4e"}]',
            ("", "", [DIE]),
        ),
        (
            "llama3_json",
            '<|python_tag|>{"name": "roll", "parameters": {"sides": 6}}',
            ("", "", [DIE]),
        ),
    ],
)
def test_text_reasoning_and_calls_are_told_apart(form, text, expected):
    assert_reads(text, reply_in(form), expected)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", " a < b <tool \n"),
        ("hermes", "Write <think> and </think>."),
        ("hermes", "<tool_call>Not JSON</tool_call> after"),
        ("hermes", HERMES([("unknown", {})])),
        ("hermes", HERMES([("roll", [6])])),
        ("hermes", HERMES([("roll", {"sides": float("nan")})])),
        ("hermes", '<tool_call>{"name": "roll", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", HERMES([OSLO])[:-20]),
        ("smollm2", FORMATS["smollm2"].write([OSLO, ("unknown", {})])),
        ("qwen3_coder", "<tool_call><function=roll><parameter=sides>6</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=roll>sides=6</function></tool_call>"),
        (
            "qwen3_coder",
            "<tool_call><function=roll><parameter=a>1<parameter=b>2</parameter></function>",
        ),
        ("hermes", '<tool_call>{"name":"roll","arguments":{},"parameters":{"a":6}}</tool_call>'),
        ("gemma4", "<|tool_call>call:weather{city:Oslo}<tool_call|>"),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Os'),
        ("mistral", '[TOOL_CALLS]roll[ARGS]{}[TOOL_CALLS]weather[ARGS]{"city": "Os'),
        ("lfm2", "<|tool_call_start|>[roll(sides=6), weather(city='Os"),
        ("lfm2", "<|tool_call_start|>[roll(6)]<|tool_call_end|> So."),
        ("lfm2", "<|tool_call_start|>[roll(sides=6), fly()]<|tool_call_end|>"),
        ("olmo3", "<function_calls></function_calls>"),
        ("pythonic", "[]"),
        ("pythonic", "[1] Hume, A Treatise"),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", 'As in {"name": "roll", "parameters": {}}'),
    ],
)
def test_what_only_looks_like_a_call_is_content(form, text):
    assert_reads(text, reply_in(form), ("", text, []))


@pytest.mark.parametrize("form", FORMATS)
def test_any_jumble_of_tags_reads_the_same_in_pieces(form):
    rng, reply, with_calls = random.Random(0), reply_in(form), 0
    words = ["<tool_call>", "</tool_call>", "<think>", "</think>", *'"\\{}[<a \n']
    words += [FORMATS[form].opening, FORMATS[form].closing, *FORMATS[form].quotes]
    words += [FORMATS[form].write([OSLO])] * 3
    for _ in range(300):
        text = "".join(rng.choices(words, k=rng.randint(1, 7)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        pieces = [text[i:j] for i, j in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = read([text], reply)
        assert read(pieces, reply) == whole, pieces
        with_calls += bool(whole[2])
    assert with_calls > (10 if form == "pythonic" else 20)  # no text may follow its call


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_the_format_is_found_without_a_flag(llm, form, strict):
    text = as_enforced(form, [OSLO]) if strict else FORMATS[form].write([OSLO])
    output = saying(llm, text, form, tools=tools(strict))
    assert (output.text, output.content, plain(output.tool_calls)) == (text, "", [OSLO])
    output = saying(llm, "No need.", form, tools=tools(strict))
    assert (output.content, output.tool_calls, output.finish_reason) == ("No need.", [], "stop")


def test_the_options_offer_every_format():
    assert set(TOOL_CALL_PARSERS) == FORMATS.keys() and set(REASONING_PARSERS) == TAGS.keys()


@pytest.mark.parametrize("form", ["llama3_json", "lfm2", "olmo3", "pythonic"])
def test_a_flag_names_the_format(form):
    text = FORMATS[form].write([OSLO])
    output = saying(make_llm(tool_call_parser=form), text, "smollm2", tools=tools())
    assert plain(output.tool_calls) == [OSLO]


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = byte_tokenizer()
    call = {"open_pattern": r"<call=(?P<name>\w+)>", "close": "</call>", "content": "json"}
    call |= {"repeats": True, "transform": {"name": "{name}", "arguments": "{content}"}}
    call["transform"] = {"function": call["transform"]}
    fields = {"tool_calls": call, "content": {"content_args": {"strip": False}}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    llm = make_llm(tokenizer)
    output = saying(llm, 'Wait.<call=weather>{"city": "Oslo"}</call>', "xml", tools=tools())
    assert (output.content, plain(output.tool_calls)) == ("Wait.", [OSLO])
    output = saying(llm, '<call=roll>{"sides": "6"}</call>', "xml", tools=tools())
    assert plain(output.tool_calls) == [DIE]
    broken = 'Wait.<call=weather>{"city": </call> So.'
    output = saying(llm, broken, "xml", tools=tools())
    assert (output.content, output.tool_calls) == (broken, [])


@pytest.mark.parametrize("special", [False, True])
def test_tags_that_are_tokens_of_their_own(special):
    tokenizer = byte_tokenizer()
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    tokenizer.add_tokens(tags, special_tokens=special)
    llm = make_llm(tokenizer)
    text = f"<think>Hm.</think>\n\n{HERMES([OSLO, DIE])}"
    for choice in ("auto", "required"):
        output = saying(llm, text, tools=tools(strict=True), tool_choice=choice)
        assert (output.reasoning, output.content) == ("Hm.", "")
        assert plain(output.tool_calls) == [OSLO, DIE]
        assert set(tokenizer.convert_tokens_to_ids(tags)) <= set(output.token_ids)


@pytest.mark.parametrize("template", [*FORMATS, "xml"])
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"tool_choice": "required"}, {"weather", "roll"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "roll"}),
        ({"tool_choice": {"type": "function", "function": {"name": "roll"}}}, {"roll"}),
        ({"tool_choice": "weather"}, {"weather"}),
    ],
)
def test_a_random_models_forced_calls_are_valid(llm, template, options, names):
    params = SamplingParams(temperature=20, seed=0, n=16, max_tokens=500)
    outputs = chat(llm, params, template, tools=tools(), **options).outputs
    calls = [plain(output.tool_calls) for output in outputs if output.finish_reason == "stop"]
    assert len(calls) > 12 and all(calls)
    for name, arguments in (call for each in calls for call in each):
        jsonschema.validate(arguments, SCHEMAS[name])
    assert {name for each in calls for name, _ in each} == names
    is_parallel = options == {"tool_choice": "required"} and template != "llama3_json"
    assert (max(map(len, calls)) > 1) == is_parallel


@pytest.mark.parametrize("before", ["", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize("form", FORMATS)
def test_strict_corrects_a_call_and_its_absence_does_not(llm, form, before):
    text = before + as_enforced(form, [("roll", {"sides": 7})])
    assert plain(saying(llm, text, form, tools=tools()).tool_calls) == [("roll", {"sides": 7})]
    options = {"tools": tools(strict=True), "parallel_tool_calls": form != "pythonic"}
    calls = plain(saying(llm, text, form, **options).tool_calls)
    assert calls[0] in (DIE, ("roll", {"sides": 20}))


def with_and_without_strict(llm, form, before):
    """What a model that wants a die of 7 sides says: the text, and its two outputs."""
    text = before + FORMATS[form].write([("roll", {"sides": 7})])
    one = {"parallel_tool_calls": form != "lfm2"}  # off its script, it never ends that list
    return text, *(saying(llm, text, form, tools=tools(strict), **one) for strict in (True, False))


@pytest.mark.parametrize("before", [" ", "\x1c", "<|python_tag|>", "<think></think>"])
@pytest.mark.parametrize("form", ["hermes", "smollm2", "lfm2", "olmo3"])
def test_nothing_before_a_strict_call_frees_it_from_its_schema(llm, form, before):
    _, strict, free = with_and_without_strict(llm, form, before)
    assert plain(free.tool_calls) == [("roll", {"sides": 7})]
    assert strict.tool_calls[0].function.name == "roll"
    for name, arguments in plain(strict.tool_calls):
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("before", [" ", "<|python_tag|>", "<think></think>"])
@pytest.mark.parametrize("form", ["llama3_json", "pythonic"])
def test_a_strict_call_without_tags_cannot_be_written_where_it_would_be_free(llm, form, before):
    text, strict, free = with_and_without_strict(llm, form, before)
    assert plain(free.tool_calls) == [("roll", {"sides": 7})]
    assert strict.tool_calls == [] and not strict.text.startswith(text)


@pytest.mark.parametrize(
    ("form", "before"), [("llama3_json", "\x1c"), *((form, "<think>") for form in FORMATS)]
)
def test_what_a_strict_grammar_may_leave_free_is_not_read_as_a_call(llm, form, before):
    text, strict, free = with_and_without_strict(llm, form, before)
    assert free.text == text and strict.tool_calls == free.tool_calls == []


@pytest.mark.parametrize("template", ["hermes", "llama3_json", "pythonic"])
def test_tools_beside_a_constraint_give_a_call_or_a_valid_answer(llm, template):
    def reply_to(text, **constraint):
        output = saying(llm, text, template, constraint, tools=tools(strict=True))
        return output.content, plain(output.tool_calls)

    assert reply_to(HERMES([OSLO]), json_object=True) == ("", [OSLO])
    assert reply_to('"maybe"', json={"const": "no"}) == ('"no"', [])
    for text in ['{"age": 34}', '{"name": "roll", "parameters": {"sides": 99}}']:
        assert reply_to(text, json_object=True) == (text, [])
    inside = ' <tool_call>{"name": "roll"}</tool_call> '
    assert reply_to(inside, regex=" .*") == (inside, [])
    with pytest.raises(ValueError, match="told from a call"):
        reply_to("", regex="<table>")


@pytest.mark.parametrize("text", ["<table>", "<think>a</think><answer>b</answer>", " <think>a"])
def test_an_answer_that_begins_like_reasoning_is_still_the_answer(llm, text):
    output = saying(llm, text, "may think", {"choice": [text]})
    assert (output.reasoning, output.content) == (None, text)


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_call_is_not_handed_out_if_its_reply_was_cut_off(llm, strict):
    text = HERMES([DIE])
    output = saying(llm, f"{text} And more", max_tokens=len(text) + 2, tools=tools(strict))
    assert (output.finish_reason, plain(output.tool_calls)) == ("length", [] if strict else [DIE])


def test_a_stream_raises_if_its_answer_fails_the_schema(llm):
    constraint = {"json": {"type": "array", "uniqueItems": True}}
    params = greedy(9, logits_processors=[Script("[1,1]")], structured_outputs=constraint)
    with pytest.raises(ValueError, match="unique"):
        list(llm.stream(QUESTION, params))


def test_numbers_in_arguments_stay_as_written(llm):
    arguments = '{"a": [1e999, 12345678901234567.89, -0], "b": {"c": null}}'
    text = HERMES([("f", "?")]).replace('"?"', arguments)
    offered = named("f", parameters={"type": "object"})
    (call,) = saying(llm, text, tools=offered, tool_choice="required").tool_calls
    assert call.function.arguments == arguments


def test_a_constrained_stream_leaves_the_reasoning_out():
    tokenizer, script = byte_tokenizer(), Script("<think>Hm.</think>\n\n{}")
    tokenizer.chat_template = TEMPLATES["may think"]
    params = greedy(40, logits_processors=[script], structured_outputs={"json_object": True})
    assert "".join(make_llm(tokenizer).stream(QUESTION, params)) == "{}"
    assert next(script.token_ids, None) is None


def test_none_offers_nothing_and_one_call_may_be_asked_for(llm):
    text = HERMES([OSLO, DIE])
    output = saying(llm, text, tools=tools(), tool_choice="none")
    assert (output.content, output.tool_calls) == (text, [])
    assert "weather" not in chat(llm, greedy(1), tools=tools(), tool_choice="none").prompt
    assert plain(saying(llm, text, tools=tools(), parallel_tool_calls=False).tool_calls) == [OSLO]


@pytest.mark.parametrize("template", [*FORMATS, "xml"])
def test_tools_calls_and_results_reach_the_prompt(llm, template):
    calls = saying(llm, HERMES([OSLO, DIE]), tools=tools()).tool_calls
    history = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "sleet"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "four"},
    ]
    assert calls[0].id != calls[1].id
    oslo, die = '{"city": "Oslo"}', '{"sides": 6}'
    if template in ("lfm2", "olmo3", "pythonic"):
        oslo, die = 'city="Oslo"', "sides=6"
    for offered in (tools(), None):
        prompt = chat(llm, greedy(1), template, history, tools=offered).prompt
        assert re.search(f"Be brief.*Hi.*{oslo}.*{die}.*sleet.*four", prompt, re.S)
        assert ("maxLength" in prompt) == bool(offered)


def test_with_no_system_prompt_the_tools_go_in_the_first_message_or_are_refused(llm):
    options = {"tools": tools(), "chat_template": "{{ messages[-1].content }}"}
    assert re.search("weather.*Hi$", llm.chat(QUESTION, greedy(1), **options)[0].prompt, re.S)
    with pytest.raises(ValueError, match="leaves out a message"):
        llm.chat([*QUESTION, {"role": "assistant", "content": "Hello"}, *QUESTION], **options)
    with pytest.raises(ValueError, match="left the tool 'weather' out"):
        chat(make_llm(tool_call_parser="phi4_mini"), greedy(1), "smollm2", tools=tools())


@pytest.mark.parametrize(
    "listing", ["tools[0] | tojson", "tools[0].function.description + tools[0].function.name"]
)
def test_we_list_the_tools_that_a_template_drops_or_refuses(llm, listing):
    template = TEMPLATES["hermes"].replace("tools | tojson", listing)
    (result,) = llm.chat(QUESTION, greedy(1), tools=tools(), chat_template=template)
    assert re.search("<tools>.*weather.*roll.*</tools>.*Hi", result.prompt, re.S)


def test_our_listing_puts_a_schemas_type_first(llm):
    offered = named("f", parameters={"properties": {}, "type": "object"})
    prompt = chat(llm, greedy(1), "smollm2", tools=offered).prompt
    assert '{"type": "object", "properties": {}}' in prompt


def test_a_python_function_is_a_tool(llm):
    def is_even(number: bool) -> bool:
        """Says whether it is even.

        Args:
            number: Which one.
        """

    result = chat(llm, greedy(200), tools=[is_even], tool_choice="is_even")
    ((name, arguments),) = plain(result.outputs[0].tool_calls)
    assert name == "is_even" and type(arguments["number"]) is bool and "Which one" in result.prompt


@pytest.mark.parametrize(
    ("template", "text", "reasoning"),
    [
        ("may think", "<think>\nIs it 7?\n</think>\n\n12", "Is it 7?"),
        ("may think", "12", None),
        ("opened", "Is it 7?\n</think>\n\n12", "Is it 7?"),
        ("closed", "12", None),
    ],
)
def test_reasoning_is_apart_and_the_constraint_starts_after_it(llm, template, text, reasoning):
    digits = {"regex": "[0-9]{2}"}
    for output in [
        saying(llm, text, template, digits),
        saying(llm, text, template, tools=tools()),
        saying(llm, text, template),
    ]:
        assert (output.text, output.reasoning, output.content) == (text, reasoning, "12")
    corrected = saying(llm, text.replace("12", "1x"), template, digits)
    assert corrected.reasoning == reasoning and re.fullmatch("[0-9]{2}", corrected.content)


def test_a_model_that_is_not_known_to_think_needs_the_option(llm):
    text = "<think>Hm.</think>No."
    assert saying(llm, text).content == text
    output = saying(make_llm(reasoning_parser="qwen3"), text)
    assert (output.reasoning, output.content) == ("Hm.", "No.")


def test_granite_wraps_its_answer_too(llm):
    answer = "Send <response>no</response>."
    script = Script(f"<think>Hm.</think><response>{answer}</response>")
    template = TEMPLATES["hermes"] + "{# <think></think> <response></response> #}"
    (result,) = llm.chat(QUESTION, greedy(99, logits_processors=[script]), chat_template=template)
    assert (result.outputs[0].reasoning, result.outputs[0].content) == ("Hm.", answer)
    reply = ReplyFormat(None, False, Thinking.OPTIONAL, think_tags=TAGS["granite"])
    assert_reads(result.outputs[0].text, reply, ("Hm.", answer, []))
    assert_reads(answer, reply, ("", answer, []))


def test_a_tokenizers_own_tags_for_reasoning_are_used():
    tokenizer = byte_tokenizer()
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    output = saying(make_llm(tokenizer), "((Hm.))No.")
    assert (output.reasoning, output.content) == ("Hm.", "No.")


def test_an_answer_cannot_end_inside_its_reasoning(llm):
    output = saying(llm, "Hm", "opened", {"regex": "a"}, max_tokens=12)
    assert (output.finish_reason, output.content) == ("length", "")


def test_a_model_that_does_not_think_is_constrained_from_the_start(llm):
    assert saying(llm, "<think>", "smollm2", {"regex": "a"}).text == "a"


def named(name, **fields):
    return [{"type": "function", "function": {"name": name, **fields}}]


UNIQUE = {"type": "array", "uniqueItems": True}
ELSEWHERE = {"$ref": "other.json"}


@pytest.mark.parametrize("before", ["", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize(("tags", "finish_reason"), [([1, 2], "stop"), ([1, 1], "error")])
def test_what_no_mask_can_enforce_is_checked_at_the_end(llm, before, tags, finish_reason):
    call = before + HERMES([("tag", {"tags": tags})])
    for options in (
        {"text": call, "tools": [function("tag", True, tags=UNIQUE)]},
        {"text": call, "tools": [function("tag", tags=UNIQUE)], "tool_choice": "tag"},
        {"text": f"{before}{tags}", "constraint": {"json": UNIQUE}},
        {"text": f"{before}{tags}", "constraint": {"json": UNIQUE}, "tools": tools()},
    ):
        output = saying(llm, template="may think", **options)
        assert (output.text, output.finish_reason) == (options["text"], finish_reason)
        assert bool(output.tool_calls) == (options["text"] == call and finish_reason == "stop")
    assert saying(llm, call, tools=[function("tag", tags=UNIQUE)]).finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": "weather"}, "a list"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [lambda: 0]}, "docstring"),
        ({"tools": named('a"b')}, "function.name"),
        ({"tools": named("a", parameters={"type": "array"})}, "schema of an object"),
        ({"tools": named("a", strict="yes")}, "strict"),
        ({"tools": named("a", description="x" * 500_000)}, "500000"),
        ({"tools": [named("a")[0] | {"strict": "yes"}]}, "strict"),
        ({"tools": named("a", parameters=json.loads('{"a":' * 600 + "1" + "}" * 600))}, "deep"),
        ({"tools": named("a") * 2}, "Two tools"),
        ({"tools": [function(f"f{i}") for i in range(257)]}, "256"),
        ({"tools": [*tools(), function("tag", True, tags=ELSEWHERE)]}, "Tool 'tag'"),
        ({"tools": [function("tag", tags=ELSEWHERE)], "tool_choice": "required"}, "other.json"),
        ({"tools": tools(), "tool_choice": "missing"}, "tool_choice"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": tools(), "parallel_tool_calls": 1}, "parallel_tool_calls"),
    ],
)
def test_a_refusal_names_its_cause(llm, options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        llm.chat(QUESTION, **options)
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.parametrize("arguments", ["{", "[1]", json.dumps("text")])
def test_a_broken_call_in_the_history_reaches_the_prompt(llm, arguments):
    call = {"function": {"name": "roll", "arguments": arguments}}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, *QUESTION]
    assert json.dumps({"arguments": arguments}) in chat(llm, greedy(1), messages=history).prompt


def allowing(mode, *names):
    chosen = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": chosen}}


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(llm):
    options = {"tools": tools(), "tool_choice": allowing("auto", "roll")}
    assert "weather" in chat(llm, greedy(1), **options).prompt
    assert plain(saying(llm, HERMES([DIE]), **options).tool_calls) == [DIE]
    assert saying(llm, HERMES([OSLO]), **options).tool_calls == []
    forced = saying(llm, "No.", tools=tools(), tool_choice=allowing("required", "roll"))
    assert {call.function.name for call in forced.tool_calls} == {"roll"}
    with pytest.raises(ValueError, match="allowed_tools"):
        chat(llm, greedy(1), tools=tools(), tool_choice=allowing("auto", "fly"))


@pytest.mark.parametrize("form", FORMATS)
def test_reading_a_streamed_call_is_linear(form, monkeypatch):
    scanned, unfinished = [], call_splitter._start_of_unfinished_tag

    def counting(text, start, tags):  # it is shown whatever is about to be searched
        scanned.append(len(text) - start)
        return unfinished(text, start, tags)

    monkeypatch.setattr(call_splitter, "_start_of_unfinished_tag", counting)
    call = ("weather", {"city": 'a "</tool_call>" \\ b' * 1600})
    text = FORMATS[form].write([call])
    pieces = [text[i : i + 4] for i in range(0, len(text), 4)]
    assert read(pieces, reply_in(form)) == ("", "", [call])
    assert len(text) <= sum(scanned) < 5 * len(text)


def xml(**values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, "2", 2),
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, '  "a\n\n</tool_call>\n', '  "a\n\n</tool_call>\n'),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "07", "07"),
        ({"enum": [6, 20]}, "6", 6),
        ({"$ref": "#/$defs/Place"}, '{"at": [1]}', {"at": [1]}),
        ({"properties": {}}, '{"k": 1}', {"k": 1}),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_xml_argument_gets_its_type_from_the_schema(schema, written, value):
    place = {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/Place"}]}
    offered = named("f", parameters={"properties": {"a": schema}, "$defs": {"Place": place}})
    reply = reply_in("qwen3_coder")._replace(offer=read_offer(offered, "auto", True))
    assert_reads(xml(a=written), reply, ("", "", [("f", {"a": value})]))


def test_an_xml_argument_that_is_not_listed_gets_its_type_too():
    offered = named("f", parameters={"additionalProperties": {"type": "integer"}})
    reply = reply_in("qwen3_coder")._replace(offer=read_offer(offered, "auto", True))
    assert read([xml(a=2)], reply) == ("", "", [("f", {"a": 2})])


@pytest.mark.parametrize("quote", ["'", '"', "'''", '"""'])
def test_a_tag_inside_a_python_string_is_text(quote):
    inside = f"{quote[1:]} <|tool_call_end|>\\{quote[0]}\\\\"
    text = f"<|tool_call_start|>[weather(city={quote}{inside}{quote}, a='')]<|tool_call_end|>So."
    arguments = {"city": f"{quote[1:]} <|tool_call_end|>{quote[0]}\\", "a": ""}
    assert_reads(text, reply_in("lfm2"), ("", "So.", [("weather", arguments)]))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("olmo3", as_enforced("olmo3", [OSLO, DIE])),
        ("lfm2", as_enforced("lfm2", [OSLO, DIE])),
        ("qwen3_coder", "\n\n".join(as_enforced("qwen3_coder", [c]) for c in (OSLO, DIE))),
    ],
)
def test_forced_calls_are_joined_as_the_family_joins_them(llm, form, text):
    output = saying(llm, text, form, tools=tools(), tool_choice="required")
    assert (output.text, plain(output.tool_calls)) == (text, [OSLO, DIE])


def test_gemmas_notation_for_arguments():
    arguments = (
        'j:"a,None < 2",max-count:2,at:{k:[true,None,-1.5e3]},q:<|"|>a:"b",{<tool_call|>\\\n<|"|>'
    )
    expected = {
        "j": "a,None < 2",
        "max-count": 2,
        "at": {"k": [True, None, -1500]},
        "q": 'a:"b",{<tool_call|>\\\n',
    }
    text = f"<|tool_call>call:weather{{{arguments}}}<tool_call|>"
    assert_reads(text, reply_in("gemma4"), ("", "", [("weather", expected)]))
