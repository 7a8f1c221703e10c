"""Batch files as people save them read like clean ones, or get a message that names the cause."""

import csv
import gzip
import io
import json
import random
import tracemalloc
import zipfile

import pytest

from minipaged.batch.lines import BadLine
from minipaged.batch.prompts import PromptFile
from minipaged.batch.template import Template

PROMPTS = ["Hello, world", ' "Quoted"; and\ttabbed', "two\n\nlines", "君達は|"]


@pytest.fixture
def entries(tmp_path):
    def entries(name, content, encoding="utf-8", **options):
        data = content if isinstance(content, bytes) else content.encode(encoding)
        (tmp_path / name).write_bytes(data)
        file = PromptFile(tmp_path / name, **options)
        is_json = file.kind != "text"
        return [
            json.loads(line.text) if is_json and not isinstance(line, BadLine) else line.text
            for line in file
        ]

    return entries


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_table(entries, encoding, name, delimiter, quoting):
    rows = [["id", "prompt"], *([f"00{n}", prompt] for n, prompt in enumerate(PROMPTS))]
    expected = [{"id": id, "prompt": prompt} for id, prompt in rows[1:]]
    assert entries(name, saved(rows, delimiter=delimiter, quoting=quoting), encoding) == expected


def test_any_cells_come_back_as_they_were(entries):
    draw = random.Random(0)
    for _ in range(200):
        prompts = ["".join(draw.choices(' ,;\t|"\n\\a', k=draw.randrange(6))) + "b" for _ in "123"]
        header = draw.choice([["prompt"], ["id", "prompt"], ["prompt", "a,b;c"], ["", "prompt"]])
        rows = [
            header,
            *([each if name == "prompt" else "1" for name in header] for each in prompts),
        ]
        content = saved(rows, delimiter=draw.choice(",;\t"))
        assert [each["prompt"] for each in entries("a.csv", content)] == prompts, content


@pytest.mark.parametrize(
    "content",
    [
        'id,prompt\n1,"Hello, world"',
        ' ID , Prompt \n1, "Hello, world"\n',
        'sep=,\nMy questions,\n,\nid,prompt\n\n1,"Hello, world"\n,\n',
        'id,prompt,,\n1,"Hello, world",,\n\ufeffid,prompt,,\n',
        "id;prompt\r1;Hello, world\r",
        'prompt,id,notes\n"Hello, world",1\n',
    ],
)
def test_tables_as_people_type_them(entries, content):
    assert entries("a.csv", content) == [{"id": "1", "prompt": "Hello, world"}]


def test_another_column_and_those_that_are_left_out(entries, caplog):
    content = "Title\nQuestion\ttemperature\nWhy?\t0\n"
    assert entries("a.txt", content, column="question") == [{"id": None, "prompt": "Why?"}]
    assert "not used: ['temperature']" in caplog.text and "header is row 2" in caplog.text
    assert entries("a.csv", "prompt\nHello, world")[0]["prompt"] == "Hello, world"
    assert "more cells" in entries("a.csv", "id,prompt,\n1,Hello, world")[0]
    assert entries("a.csv", "By,Ann\n\nprompt,n\na,1", column="prompt")[0]["prompt"] == "a"


def test_a_templates_columns(entries):
    content = "Text\nnote;First  Name;TEXT\nx;Ann;Hi\nx;;Hi\nx;;\nx;Ann"
    full, gap, empty, short = entries("a.txt", content, template=Template("{text} {first name}"))
    assert full == {"id": None, "text": "Hi", "first name": "Ann"}
    assert gap == full | {"first name": ""}
    assert "is empty" in empty and "ends before the column 'text'" in short


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_every_element_of_an_array(entries, name, indent):
    elements = [*PROMPTS, {"id": 1, "prompt": "a", "stop": ["b", "c"]}]
    assert entries(name, json.dumps(elements, indent=indent), "utf-8-sig") == elements
    objects = [elements[-1]] * 2
    one_by_one = "\n".join(json.dumps(each, indent=indent or None) for each in objects)
    assert entries(name, one_by_one) == objects


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.jsonl.txt", '{"prompt": "Hi"}', "jsonl"),
        ("a", '{"prompt": "Hi"}', "jsonl"),
        ("a.txt", '[\n{"prompt": "Hi"}]', "jsonl"),
        ("a.txt", "prompt\tid\nHi\t1", "csv"),
    ],
)
def test_text_that_looks_like_something_else_needs_a_format(entries, name, content, format):
    with pytest.raises(ValueError, match=f"--format {format} .*--format text"):
        entries(name, content)
    assert [each["prompt"] for each in entries(name, content, format=format)] == ["Hi"]
    assert entries(name, content, format="text") == content.split("\n")


@pytest.mark.parametrize(
    "first", ["[Note] a prompt, then", '"Hello"', "{name} went", "[1, 2]", "Prompt, kind"]
)
def test_plain_text_is_not_mistaken(entries, first):
    assert entries("a.txt", f"{first}\n  second") == [first, "  second"]


@pytest.mark.parametrize("first", ["[INST] hi", '{"prompt": "a"', '[{"role": "user"}]'])
def test_a_bad_first_line_is_only_a_bad_line(tmp_path, first):
    (tmp_path / "a.jsonl").write_text(f'{first}\n {{"prompt": "b"}}')
    assert list(PromptFile(tmp_path / "a.jsonl")) == [(1, first), (2, ' {"prompt": "b"}')]


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("sheet1.xml", "Hi")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options", "problem"),
    [
        ("a.jsonl.gz", gzip.compress(b'"Hi"', mtime=0), {}, "compressed with gzip"),
        ("a.xlsx", zipped(), {"encoding": "cp1252"}, "xlsx"),
        ("a.txt", r"{\rtf1\ansi Hi}", {}, "rich text"),
        ("a.csv", "id,question\n1,Why?", {}, "no column called 'prompt'.*--column.*--format text"),
        ("a.csv", "prompt,Prompt\na,b", {}, "two columns"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', {}, "row 3 has a stray quotation"),
        ("a.json", '[\n "a",\n "b",\n]', {}, "not JSON.*line 4"),
        ("a.json", "[" * 100_000, {}, "nested too deeply"),
        ("a.jsonl", '"a"', {"column": "text"}, "--column is for CSV"),
        ("a.txt", "a", {"format": "xml"}, "--format must be"),
        ("a.txt", "1\tWhy?\n2\tHow?", {}, "looks like a table.*--format text"),
        ("a.csv", "1,Why?\nid,prompt\n2,How?", {}, "row 2 is its header, but row 1 looks like"),
        ("a.csv", "Why?\nprompt\nHow?", {}, "row 1 looks like data"),
        ("a.csv", "prompt,Max tokens\na,9", {}, "'max tokens' looks like a setting.*--column"),
        ("a.csv", "system,prompt\na,b", {}, "'system' looks like a setting"),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_gets_its_real_cause(entries, name, content, options, problem):
    with pytest.raises(ValueError, match=problem):
        entries(name, content, **options)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.csv", "id,prompt\n", "1,{}\n"), ("a.jsonl", "", '"{}"\n'), ("a.txt", "", "{}\n")],
)
def test_a_file_of_lines_is_never_held_whole(tmp_path, name, header, row):
    (tmp_path / name).write_text(header + row.format("a" * 1000) * 5000)
    tracemalloc.start()
    count = sum(1 for _ in PromptFile(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 5000 and peak < 500_000  # of 5 MB
