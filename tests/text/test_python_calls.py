"""Reading and writing tool calls in Python's notation."""

import json
import random

import pytest

from minipaged.text.python_calls import read_python, write_call

pytestmark = pytest.mark.filterwarnings("error")  # Python warns of some escapes


def read(text):
    calls, after = read_python(text, {})
    assert after == ""
    return [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(
    ("written", "as_json"),
    [
        ("[True, False, None, true, false, null]", "[true, false, null, true, false, null]"),
        ("[1e999, 12345678901234567.89, -0]", "[1e999, 12345678901234567.89, -0]"),
        ("[.5, 2., +3, 1_000, 0x10]", "[0.5, 2.0, 3, 1000, 16]"),
        pytest.param("9" * 5000, "9" * 5000, id="5000 digits"),
        ("{'k' :(1, 2,), \"l\":{'m':-1}}", '{"k": [1, 2], "l": {"m": -1}}'),
        ("'two\nlines'", r'"two\nlines"'),
        (r"'it\'s \x41\101é\n君\君'", r'''"it's AAé\n君\\君"'''),
        (r"'\d+\.\777'", r'"\\d+\\.\\777"'),
        (r"r'C:\new'", r'"C:\\new"'),
        (r'"\/\ud83e\udd8a"', '"/🦊"'),
        ("'''a 'b' c'''", "\"a 'b' c\""),
        ("'true, x=f(1)] # no'", '"true, x=f(1)] # no"'),
    ],
)
def test_a_value_becomes_json(written, as_json):
    assert read(f"[f(a={written})]") == [("f", f'{{"a": {as_json}}}')]


@pytest.mark.parametrize("name", ["get-weather", "maps.v2/find", "mcp:3d", "import", "ﬁnd", ":"])
def test_a_name_need_not_be_an_identifier(name):
    assert read(f"[{name}({name} = 1)]") == [(name, f'{{"{name}": 1}}')]


@pytest.mark.parametrize("text", ["[f(), g(a=1),]", "f()\n\n  g(\na=1\n)\n", "f(), g(**{'a': 1})"])
def test_calls_come_in_a_list_or_one_to_a_line(text):
    assert read(text) == [("f", "{}"), ("g", '{"a": 1}')]


@pytest.mark.parametrize(
    "text",
    [
        *["", "f", "f(a=1", "f(a='x", "f(a='x)", "[f(a=1)", "f() g()", "f()()", "x = f()", "'f'()"],
        *["f(1)", "f(*[1])", "f(**[1])", "f(a=1, a=2)", "f(a=1, **{'a': 2})", "f('a'=1)"],
        *["f(a=b)", "f(a=1+2)", "f(a=2**8)", "f(a=g())", "f(a={1})", "f(a={1: 2})", "f(a={**{}})"],
        *["f(a=b'x')", "f(a=f'{x}')", "f(a='it's')", r"f(a='\ud800')", r"f(a='\x')", "f(a=\0)"],
        *["f(a=007)", "f(a=1j)", "f(a=NaN)", "f(a=inf)", "f(a=1.e999)", "f(a=...)"],
        "f(a=1) # , g()",
        "f(a=__import__('os').getpid())",
    ],
)
def test_nothing_is_guessed_or_evaluated(text):
    with pytest.raises(ValueError):
        read(text)


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("", "[", ""),
        ("g", "()", ""),
        ("", "1**", "1"),
        ("", "1*", "1"),
        ("", "-", "1"),
        ("0x", "f", ""),
        ("'", r"\'", ""),
    ],
)
def test_what_is_too_deep_or_too_long_raises_what_the_reply_parser_catches(start, repeated, end):
    with pytest.raises((ValueError, RecursionError)):
        read(f"f(a={start}{repeated * 20_000}{end})")


def test_a_call_is_written_with_keywords_where_it_can_be():
    arguments = {"from": "Å", "n": [1, None], "on": True}
    assert write_call("f", arguments) == 'f(from="Å", n=[1, null], on=True)'
    assert write_call("f", {"a b": 1}) == 'f(**{"a b": 1})'


def test_any_text_survives_in_our_notation_in_pythons_and_in_json():
    rng = random.Random(0)
    for _ in range(300):
        key, text = ("".join(rng.choices("ar'\"\\\n\0/:,)# é🦊", k=size)) for size in (2, 6))
        arguments = {key: text, "more": [{text: rng.random()}, None]}
        pythons, in_json = f"f(**{arguments!r})", f"f(**{json.dumps(arguments)})"
        for written in (write_call("f", arguments), pythons, in_json):
            assert read(written) == [("f", json.dumps(arguments, ensure_ascii=False))]
