"""`minipaged generate --input --output`."""

import json
import re
import subprocess
import sys

import pytest

from minipaged.batch import lines as line_reader
from minipaged.batch.identity import Flags, Identity
from minipaged.batch.prompts import PromptFile
from minipaged.batch.results import ResultFile
from support.batches import read
from support.commands import invoke
from support.harness import ROOT, generate, greedy, harsh_llm, python_environment, run_python
from support.replies import tools
from support.servers import wait_until

TEXT = "Paging is\n\n  \n君達は\u2028!\nlast, with no newline"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editors_file_reads_like_a_clean_one(tmp_path, encoding, newline):
    (tmp_path / "in").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    lines = list(PromptFile(tmp_path / "in", None))
    assert lines == [(1, "Paging is"), (4, "君達は\u2028!"), (5, "last, with no newline")]


def test_results_are_the_librarys_and_a_rerun_adds_only_what_is_new(run, tiny_folder):
    llm, first = harsh_llm(tiny_folder), run(TEXT)
    expected = [generate(llm, text, greedy(5)).text for text in TEXT.split("\n") if text.strip()]
    assert [(r["line"], r["text"]) for r in first.records] == [
        *zip((1, 4, 5), expected, strict=True)
    ]
    again = run(TEXT + "\nmore", "--num-blocks", 9)
    assert again.records[:3] == first.records and "4 results, 3 of them" in again.stdout


def test_another_encoding_gets_a_message_and_a_flag(run, tmp_path):
    with pytest.raises(ValueError, match=r"see line 2.*--encoding"):
        run("fine\n君達は", encoding="shift_jis")
    assert not (tmp_path / "out.jsonl").exists()
    records = run("fine\n君達は", "--encoding", "shift_jis", encoding="shift_jis").records
    assert records[1]["prompt_tokens"] == 10
    with pytest.raises(ValueError, match="no text encoding"):
        run("fine", "--encoding", "klingon")


def test_lines_may_have_constraints_and_tools(run):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200}
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": ["君"]}}}
    lines = [
        {"prompt": "Hi", "structured_outputs": {"choice": ["yes"]}},
        chat | {"response_format": schema},
        chat | {"tools": tools(), "tool_choice": "roll"},
        {"prompt": "Hi", "tools": tools()},
        {"prompt": "Hi", "structured_outputs": {"json": {"type": "strnig"}}},
    ]
    result = run("\n".join(map(json.dumps, lines)), name="in.jsonl")
    choice, record, called = result.records
    assert (choice["text"], json.loads(record["text"])) == ("yes", ["君"])
    (call,) = called["tool_calls"]
    assert call["function"]["name"] == "roll" and "tool_calls" not in record
    assert json.loads(call["function"]["arguments"])["sides"] in (6, 20)
    assert re.search(r"line 4: tools need messages.*\n.*line 5: .*strnig", result.stderr)


def test_bad_lines_are_reported_by_number_and_can_be_mended(run, monkeypatch):
    monkeypatch.setattr(line_reader, "LONGEST_LINE", 9000)
    good = [
        '{"id": {"mine": [1]}, "prompt": "a", "max_tokens": 2, "n": 2, "temperature": 1}',
        '{"id": "</b>", "messages": [{"role": "user", "content": "Hi"}]}',
        '{"prompt_token_ids": [5, 6], "logit_bias": {"70": 99}}',
        '"just a string"',
    ]
    bad = {
        "{": "not JSON",
        "[1]": "an object",
        '{"text": "a"}': "exactly one of",
        '{"prompt": ""}': "empty",
        '{"prompt": "a", "max_token": 1}': "max_token",
        '{"prompt": "a", "id": "\\ud800"}': "Unicode",
        '{"prompt": "a", "id": NaN}': "NaN",
        '{"messages": "Hi"}': "conversation",
        json.dumps("a" * 3000): "3001 tokens",
        "x" * 20_000: "longer than",
        json.dumps({"prompt": "a", "min_tokens": 1, "stop_token_ids": [*range(263)]}): "ruled out",
    }
    result = run("\n".join([*bad, *good]), name="in.jsonl")
    assert result.exit_code == 1 and [record["line"] for record in result.records] == [
        12,
        13,
        14,
        15,
    ]
    for number, problem in enumerate(bad.values(), 1):
        assert any(f"line {number}:" in t and problem in t for t in result.stderr.splitlines())
    first, second, third, _ = result.records
    assert (first["id"], len(first["outputs"]), first["output_tokens"]) == ({"mine": [1]}, 2, 4)
    assert (second["id"], third["text"]) == ("</b>", "eeeee")
    mended = run("\n".join(['"a"'] * len(bad) + good), name="in.jsonl")
    assert (mended.exit_code, len(mended.records)) == (0, 15)


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"my notes\n",
        b'{"line": 1}\n',
        b'{"format": "png"} ',
        b'{"format": 1, "line": 2}',
        b"\xff\x00\n",
    ],
)
def test_an_unrelated_file_is_never_touched(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match="It is unchanged"):
        run("a")
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    "change", [("a\nB",), ("b\na",), ("a",), ("a\n\nb",), ("a\nb", "--seed", 1)]
)
def test_results_of_another_run_are_never_mixed_in(run, tmp_path, change):
    run("a\nb")
    with (tmp_path / "out.jsonl").open("ab") as file:
        file.write(b'{"form')
    before = (tmp_path / "out.jsonl").read_bytes()
    with pytest.raises(ValueError, match="other prompts"):
        run(*change)
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "flag",
    [
        ("--dtype", "bfloat16"),
        ("--max-model-len", 64),
        ("--quantization", "int8"),
        ("--format", "jsonl"),
    ],
    ids=str,
)
def test_a_rerun_with_options_that_change_answers_is_another_job(run, tmp_path, flag):
    first = run('"a"').records
    with pytest.raises(ValueError, match=f"made with another .*{flag[0]}"):
        run('"a"\n"b"', *flag)
    assert read(tmp_path / "out.jsonl") == first


def test_a_lines_settings_mean_what_the_flags_mean(run, tmp_path):
    def texts(line, *flags):
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        (record,) = run(json.dumps({"prompt": "Hi"} | line), *flags, name="in.jsonl").records
        return [each["text"] for each in record.get("outputs", [record])]

    own = {"n": 3, "top_p": 0.9, "seed": 1}
    assert texts(own) == texts({}, "--n", 3, "--top-p", 0.9, "--seed", 1)
    assert len(set(texts(own))) == 3 and len(set(texts(own, "--temperature", 0))) == 1
    assert texts({"n": 1, "top_p": 1.0}) == texts({})  # the defaults of many clients
    as_pandas_writes = {"n": 3.0, "seed": 1.0, "max_tokens": 9.0, "stop_token_ids": [7.0]}
    assert texts(own | as_pandas_writes) == texts(own | {"max_tokens": 9, "stop_token_ids": [7]})


@pytest.mark.parametrize(
    ("name", "content"),
    [("in.csv", "id,prompt\n7,a\n8,b,c\n9,\n"), ("in.json", '[\n "a",\n 1,\n {"id": 9}]')],
)
def test_rows_and_elements_resume_and_are_reported_by_number(run, name, content):
    first = run(content, name=name)
    entry, number = ("row", 2) if name == "in.csv" else ("element", 1)
    assert [record["line"] for record in first.records] == [number] and first.exit_code == 1
    assert re.findall(rf"{entry} (\d):", first.stderr) == [str(number + 1), str(number + 2)]
    mended = content.replace("b,c", '"b,c"').replace("9,", "9,d")
    mended = mended.replace(" 1,", '"b",').replace('"id"', '"prompt": "c", "id"')
    again = run(mended, name=name)
    assert "3 results, 1 of them" in again.stdout and str(again.records[2]["id"]) == "9"


def test_openais_batch_format(run, tiny_folder, caplog):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    hello = [{"role": "user", "content": "Hi"}]
    requests = [
        ("chat/completions", {"messages": hello, "max_completion_tokens": 7.0}),
        ("completions", {"prompt": ["a", "bc"]}),
        ("responses", {"input": "Hi", "max_output_tokens": 7}),
        ("embeddings", {"input": "Hi"}),
        ("chat/completions", {"messages": hello, "web_search_options": {}}),
        ("chat/completions", {"messages": hello, "stream": True}),
    ]
    lines = [
        {"custom_id": f"q{n}", "method": "POST", "url": f"/v1/{url}", "body": body | {"model": "x"}}
        for n, (url, body) in enumerate(requests)
    ]
    result = run("\n".join(map(json.dumps, lines)), name="in.jsonl")
    answered, failed = result.records[:3], result.records[3:]
    summary = [(r["custom_id"], r["response"]["status_code"], r["error"]) for r in answered]
    assert summary == [("q0", 200, None), ("q1", 200, None), ("q2", 200, None)]
    chat, completion, response = (record["response"]["body"] for record in answered)
    assert [(r["custom_id"], r["response"]) for r in failed] == [(f"q{n}", None) for n in (3, 4, 5)]
    llm = harsh_llm(tiny_folder)
    expected = llm.chat(hello, greedy(7))[0].outputs[0].text
    assert ChatCompletion(**chat).choices[0].message.content == expected
    assert Response(**response).output_text == expected
    texts = [choice.text for choice in Completion(**completion).choices]
    assert texts == [generate(llm, prompt, greedy(5)).text for prompt in ("a", "bc")]
    assert re.search(r"4: url must.*\n.*5: web_search_options.*\n.*6: .*stream", result.stderr)
    assert chat["model"] == str(tiny_folder) and caplog.text.count("asks for 'x'") == 1
    again = run("\n".join(map(json.dumps, lines[:3])), name="in.jsonl")
    assert again.records == answered and "3 of them from an earlier" in again.stdout


def test_a_record_torn_at_any_byte_is_done_again(run, tiny_folder, tmp_path):
    records, path = run("君\nb").records, tmp_path / "out.jsonl"
    whole = path.read_bytes()
    flags = Flags(str(tiny_folder), "text", {"max_tokens": 5}, {}, {})
    identity, prompts = (
        Identity.of(flags, records[0]["model"], None),
        PromptFile(tmp_path / "in.txt"),
    )
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        results = ResultFile(path, prompts, identity)
        results.close()
        assert sum(results.is_done) == whole[:length].count(b"\n") == len(read(path))
    assert run("君\nb").records == records


def test_a_second_run_may_not_write_to_the_same_file(run, tmp_path):
    (tmp_path / "first.txt").write_text("a")
    identity = Identity(2, "", {}, {})
    results = ResultFile(tmp_path / "out.jsonl", PromptFile(tmp_path / "first.txt"), identity)
    with pytest.raises(ValueError, match="Another run"):
        run("a")
    results.close()


def command_for(folder, tmp_path, lines):
    source, output = tmp_path / f"{lines}.txt", tmp_path / f"{lines}.jsonl"
    source.write_text("".join(f"{n} is the number of a line of this file\n" for n in range(lines)))
    flags = ["-m", folder, "--input", source, "--output", output, "--max-tokens", 3]
    return ["generate", *map(str, flags)], output


@pytest.mark.parametrize("lines", [3000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_no_result_is_lost_or_doubled_by_kill_9(tiny_folder, tmp_path, lines):
    arguments, output = command_for(tiny_folder, tmp_path, lines)
    command = [sys.executable, "-m", "minipaged", *arguments]
    with subprocess.Popen(command, env=python_environment(), cwd=ROOT) as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 30 * lines, 600)
        process.kill()
    survivors = output.read_bytes().rpartition(b"\n")[0]
    assert 0 < survivors.count(b"\n") < lines - 1
    assert invoke(*arguments).exit_code == 0
    assert output.read_bytes().startswith(survivors)
    assert sorted(record["line"] for record in read(output)) == [*range(1, lines + 1)]


@pytest.mark.soak
def test_ten_times_the_lines_need_no_more_memory(tiny_folder, tmp_path):
    script = (
        "import atexit; from minipaged.cli import main; from minipaged_kernels import machine; "
        "atexit.register(lambda: print(machine.peak_memory())); main()"
    )
    peaks = [
        int(run_python("-c", script, *command_for(tiny_folder, tmp_path, n)[0]).stdout.split()[-1])
        for n in (10_000, 100_000)
    ]
    print(f"Peak memory: {peaks[0] / 1e6:.1f} MB and {peaks[1] / 1e6:.1f} MB")
    assert peaks[1] < 1.02 * peaks[0]
