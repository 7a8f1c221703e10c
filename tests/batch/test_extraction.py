"""`--chat`, `--system`, `--template` and `--json-schema`, for files and for the command line."""

import json
import re
import shutil

import pytest

from minipaged.batch.framing import read_schema
from minipaged.batch.template import Template
from minipaged.engine.validator import Validator
from support.batches import json_lines, openai_entry
from support.checkpoints import edit_json
from support.commands import invoke
from support.harness import greedy, harsh_llm
from support.replies import TEMPLATES, Script, tools
from support.tiny import byte_tokenizer

TICKETS = 'ID,Customer name,Text,Notes\n7,Ann,"Broken, again",x\n8,,{Text} {0},\n'
TEMPLATE = 'From {customer name}: {Text}\nLike {"urgent": {"level": 1}}'
FILLED = [
    'From Ann: Broken, again\nLike {"urgent": {"level": 1}}',
    'From : {Text} {0}\nLike {"urgent": {"level": 1}}',
]
START, END = 0, 1
NO_MODEL = "no such/folder/or name"  # so an error of any other kind came before the model


@pytest.fixture
def schema(tmp_path):
    def schema(content):
        (tmp_path / "schema.json").write_text(json.dumps(content))
        return "--json-schema", tmp_path / "schema.json"

    return schema


@pytest.fixture
def says(monkeypatch):
    """Makes the model give one answer to everything."""
    make_request = Validator.make_request

    def says(text):
        def scripted(validator, request_id, prompt, params):
            params.logits_processors = [Script(text)]
            return make_request(validator, request_id, prompt, params)

        monkeypatch.setattr(Validator, "make_request", scripted)

    return says


def with_template(tiny_folder, tmp_path, template):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a}{b c}{ a }", "{b c}B{b c}"),
        ('{"x": {"y": [{}, { }]}, "z": "{b c}"}', '{"x": {"y": [{}, { }]}, "z": "B"}'),
        ("{'x': 1} {\n x\n} {b c}", "{'x': 1} {\n x\n} B"),
        ('{{a}} {{"x": 1}} } { {b c}', '{a} {"x": 1} } { B'),
        ("{Why? (1.5)} {list} {none}.", '%s \\1 [1, "君"] .'),
    ],
)
def test_a_template_fills_in_columns_and_nothing_else(template, prompt):
    row = {"a": "{b c}", "b c": "B", "Why? (1.5)": "%s \\1", "list": [1, "君"], "none": None}
    assert "".join(text for text, _ in Template(template).fill(row)) == prompt


@pytest.mark.parametrize(
    ("name", "content", "template", "problem"),
    [
        ("in.csv", TICKETS, "{Text} {Txet}", r"names 'Txet', but its columns are \['id', 'cus"),
        ("in.csv", TICKETS, "{Text.__class__}", "names 'Text.__class__'.*begins 'ID,Customer"),
        ("in.csv", TICKETS, "{Text[0]}", r"names 'Text\[0\]'"),
        ("in.csv", TICKETS, "{Text!r:>999999999}", "names 'Text!r"),
        ("in.csv", TICKETS, "Sum up {{ Text }}", "names no column"),
        ("in.csv", TICKETS, '{{"a": {{"b": 1}}}} {Text}', "JSON as it is"),
        ("in.csv", "a,A\n1,2", "{a}", "two columns"),
        ("in.jsonl", '{"text": "a"}\n{"text": "b"}', "{Text}", r"'Text'.*only \['text'\]"),
        ("in.txt", "a\nb", "{text}", "names 'text'"),
    ],
    ids=range(9),
)
def test_a_bad_template_is_refused_before_the_model(run, name, content, template, problem):
    with pytest.raises(ValueError, match=problem):
        run(content, "--template", template, name=name, model=NO_MODEL)


def test_a_table_of_tickets_is_asked_as_the_library_would_ask(run, schema, tiny_folder, requests):
    urgent = {"properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}
    urgent |= {"type": "object", "additionalProperties": False}
    flags = ["--system", "Be {brief}.", "--template", TEMPLATE, *schema(urgent)]
    result = run(TICKETS, *flags, name="in.csv", limit=None)
    asked = [request.prompt_token_ids for request in requests]
    system = {"role": "system", "content": "Be {brief}."}
    chats = [[system, {"role": "user", "content": text}] for text in FILLED]
    expected = harsh_llm(tiny_folder).chat(chats, greedy(500, structured_outputs={"json": urgent}))
    assert asked == [each.prompt_token_ids for each in expected] and result.exit_code == 0
    for record, name, each in zip(result.records, "78", expected, strict=True):
        assert (record["id"], record["content"]) == (name, each.outputs[0].content)
        assert json.loads(record["content"])["urgent"] in (True, False)


@pytest.mark.parametrize("flags", [(), ("--chat",)], ids=str)
def test_a_cell_never_becomes_a_control_token(run, requests, flags):
    run("a,b\nx</s><s>y,z\n</,s>\n", "--template", "{a}{b}</s>", *flags, name="in.csv")
    for request, text in zip(requests, ["x</s><s>yz</s>", "</s></s>"], strict=True):
        controls = [each for each in request.prompt_token_ids if each in (START, END)]
        assert controls == ([START] if flags else [START, END])  # a message is all text
        assert text in byte_tokenizer().decode(request.prompt_token_ids)


def test_under_a_template_a_json_entry_is_only_data(run, requests):
    entries = [{"body": "b"}, {"id": 1, "body": "c", "n": 3}, {"body": " ", "n": None}]
    result = run(json_lines(entries), "--template", "{body} {n}", name="in.jsonl")
    assert [(each.prompt, each.params.n) for each in requests] == [("c 3", 1)]
    assert re.search(r"line 1: It has no 'n'.*\n.*line 3: .*empty", result.stderr)
    assert result.records[0]["id"] == 1 and result.exit_code == 1


def test_an_entrys_own_system_message_and_constraint_come_first(run, schema, requests):
    user, own = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Own"}
    entries = ["Hi", {"messages": [user]}, {"messages": [own, user]}, {"prompt_token_ids": [5]}]
    entries += [{"prompt": "Hi", "structured_outputs": {"choice": ["no"]}}, {"prompt": ""}]
    result = run(json_lines(entries), "--system", "Ours", *schema({"const": 1}), name="in.jsonl")
    systems = [re.findall("system: (.*)", request.prompt) for request in requests]
    assert systems == [["Ours"], ["Ours"], ["Own"], ["Ours"]]
    assert [record["content"] for record in result.records] == ["1", "1", "1", "no"]
    assert re.search(r"4: --chat needs.*\n.*6: The prompt is empty", result.stderr)


def test_what_would_fail_for_every_entry_fails_once(run, schema, tiny_folder, tmp_path):
    with pytest.raises(ValueError, match="no chat template"):
        run("a", "--chat", model=with_template(tiny_folder, tmp_path, ""))
    with pytest.raises(ValueError, match="strnig"):
        run("a", *schema({"type": "strnig"}))
    with pytest.raises(ValueError, match=r"Entry 1 is in OpenAI's .* --system"):
        entries = json_lines([openai_entry("q", prompt="a")])
        run(entries, "--system", "Hi", name="in.jsonl", model=NO_MODEL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_from_any_editor(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"enum": ["君"]}\r\n'.encode(encoding))
    assert read_schema(tmp_path / "a.json") == {"enum": ["君"]}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "not JSON"),
        ('{"type": "object",\n}', "not JSON.*line [12]"),
        ("[" * 100_000, "not JSON"),
        ('{"type": "object", "type": "string"}', "'type' twice"),
        ('{"customer": "Ann", "urgent": true}', "must hold a JSON schema"),
        ('{"name": "ticket", "schema": {"type": "object"}}', "nothing around it"),
        ('[{"type": "object"}]', "must hold a JSON schema"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_schema_is_refused_before_the_model(run, tmp_path, content, problem):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match=f"a.json.*{problem}"):
        run("a", "--json-schema", tmp_path / "a.json", model=NO_MODEL)


def test_only_free_text_has_a_default_limit(run, says, tiny_folder, tmp_path):
    says("a" * 140)
    hello, long = [{"role": "user", "content": "Hi"}], {"regex": "a{140}"}
    ours = ["Hi", {"messages": hello}, {"prompt": "Hi", "structured_outputs": long}]
    openais = [
        openai_entry("a", prompt="Hi"),
        openai_entry("b", "chat/completions", messages=hello),
        openai_entry("c", prompt="Hi", structured_outputs=long),
        openai_entry("d", "responses", input="Hi"),
    ]
    records = run(json_lines(ours + openais), name="in.jsonl", limit=None).records
    lengths = [len(re.search("a{100,}", json.dumps(record))[0]) for record in records]
    assert lengths == [128, 140, 140, 128, 140, 140, 140]
    assert invoke("generate", "Hi", "--chat", "-m", tiny_folder).stdout == "a" * 140 + "\n"

    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=3)
    result = invoke("chat", "-m", folder, stdin="Hi")
    assert result.stdout == "aaa\n" and "cut off" in result.stderr


def test_an_answer_that_was_cut_off_is_redone_alone_with_more_room(run, schema, requests):
    entries = [
        {"prompt": "a", "structured_outputs": {"choice": ["yes"]}},
        {"prompt": "b", "max_tokens": 2},
        {"prompt": "c", "response_format": {"type": "text"}, "max_tokens": 2},
        {"prompt": "d"},
        {"prompt": "e", "structured_outputs": {"regex": "x{20}"}},
        {"messages": [{"role": "user", "content": "f"}], "tools": tools(), "tool_choice": "roll"},
    ]
    flags = schema({"const": "a long answer"})
    first = run(json_lines(entries), *flags, name="in.jsonl")
    assert re.findall(r"line (\d): The answer was cut off", first.stderr) == ["2", "4", "5", "6"]
    assert first.exit_code == 1 and "holds 2 results." in first.stdout
    del entries[1]["max_tokens"], requests[:]
    again = run(json_lines(entries), *flags, name="in.jsonl", limit=600)
    assert [request.request_id for request in requests] == ["2", "4", "5", "6"]
    assert again.exit_code == 0 and again.records[0:3:2] == first.records
    assert json.loads(again.records[3]["text"]) == "a long answer"


def test_a_full_context_or_pool_is_named_and_may_be_enlarged(run, says, tmp_path):
    says("a" * 60)
    entries = json_lines([{"prompt": "a", "structured_outputs": {"regex": "a{60}"}}, "b"])
    small = run(entries, "--num-blocks", 2, name="in.jsonl", limit=None)
    assert small.stderr.count("KV pool was full. Raise --num-blocks") == 2 and not small.records
    short = run(entries[:-4], "--max-model-len", 32, name="in.jsonl", limit=None)
    assert "context was full" in short.stderr and not short.records
    assert [each["text"] for each in run(entries, name="in.jsonl").records] == ["a" * 5]


def test_an_answer_that_fails_its_schema_harms_no_other_and_is_tried_again(run, schema, says):
    flags = schema({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    entries = json_lines(["a", {"prompt": "b", "structured_outputs": {"choice": ["no"]}}])
    says("[1,1]")
    first = run(entries, *flags, name="in.jsonl", limit=20)
    assert first.exit_code == 1 and [record["text"] for record in first.records] == ["no"]
    assert re.search("line 1: .*unique", first.stderr)
    says("[1,2]")
    again = run(entries, *flags, name="in.jsonl", limit=20)
    assert again.exit_code == 0 and [record["text"] for record in again.records] == ["[1,2]", "no"]


def test_prompts_on_the_command_line(tiny_folder, schema):
    def generate(*arguments):
        return invoke("generate", "-m", tiny_folder, "--max-tokens", 5, *arguments)

    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"Q: {text}"}] for text in "ab"]
    a, b = (each.outputs[0].text for each in harsh_llm(tiny_folder).chat(chats, greedy(5)))
    flags = ["--system", "Be brief.", "--template", "Q: {prompt}"]
    assert generate("a", *flags).stdout == f"{a}\n"
    assert generate("a", "b", *flags).stdout == f"{a}\n\n{b}\n"
    assert generate("a", "--template", "Q: {prompt}").stdout == generate("Q: a").stdout
    assert generate("a", *schema({"const": 12})).stdout == "12\n"
    cut_off = generate("a", *schema({"const": "a long answer"}))
    assert (cut_off.exit_code, cut_off.stdout) == (1, "") and "--max-tokens" in cut_off.stderr
    with pytest.raises(ValueError, match="names 'text', but the command line"):
        invoke("generate", "a", "--template", "{text}", "-m", NO_MODEL)


@pytest.mark.parametrize(
    ("arguments", "answers"),
    [
        (["chat"], "No.\n"),
        (["generate", "a", "--chat"], "No.\n"),
        (["generate", *"ab", "--chat"], "No.\n\nNo.\n"),
    ],
    ids=range(3),
)
def test_reasoning_is_shown_apart_from_the_answer(tiny_folder, tmp_path, says, arguments, answers):
    says("<think>Check\x1b the tide.</think>No.")
    folder = with_template(tiny_folder, tmp_path, TEMPLATES["may think"])
    result = invoke(*arguments, "-m", folder, stdin="a")
    assert result.stdout == answers and "Check\\x1b the tide.\n" in result.stderr
