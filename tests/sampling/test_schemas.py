"""What a schema's masks allow, and what its check passes. No model is needed."""

import datetime
import http.server
import itertools
import json
import random
import re
import threading
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer

from minipaged.sampling import json_schema, trial, worker
from minipaged.sampling.json_schema import schema_check, schema_rule
from support.schemas import small_value, tangled_schema

BYTES = LLTokenizer("byte")
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


class Judge:
    def __init__(self, schema):
        self.matcher = trial.new_matcher(BYTES, f"start: {schema_rule(schema)}")
        self.check = schema_check(schema)

    def mask_allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def check_passes(self, text):
        try:
            self.check(text)
        except ValueError:
            return False
        return True

    def random_answer(self, rng):
        matcher, answer = self.matcher.deep_copy(), bytearray()
        while not (bias := matcher.compute_logit_bias())[BYTES.eos_token]:
            allowed = [byte for byte in range(33, 127) if bias[byte]]
            marks = [byte for byte in b'"}],.@' if bias[byte]]
            answer.append(rng.choice(marks if marks and rng.random() < 0.3 else allowed))
            matcher.consume_token(answer[-1])
        return answer.decode()


def as_text(value):
    return json.dumps(value, ensure_ascii=False)


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def pattern(text):
    return STRING | {"pattern": text}


def of_format(name):
    return STRING | {"format": name}


def measure(key, *units):
    return closed(**{key: NULL}, unit={"enum": units}) | {"required": [key]}


def when(tag, then):
    return {"if": {"properties": {"tag": {"const": tag}}}, "then": then}


ABC = closed(a=NULL, b=NULL, c=NULL)
A, B, AB, ALL = (dict.fromkeys(keys) for keys in ("a", "b", "ab", "abc"))
EMAIL = of_format("email") | {"pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]*\w@(?:[a-z]+\.)+[a-z]{2,}$"}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "required": ["id"]}}}

# A schema, values that fit it, and values that do not.
ENFORCED_BY_THE_MASK = {
    "a record": ({"propertyNames": STRING, "additionalProperties": NULL}, [{}, AB], [{"a": 1}]),
    "keys from a list": ({"propertyNames": {"enum": ["a", "b"]}}, [A, AB], [ALL]),
    "keys by pattern": ({"propertyNames": pattern("^[ab]$"), "required": ["a"]}, [AB], [B, ALL]),
    "short keys": ({"propertyNames": {"maxLength": 1}}, [ALL], [{"ab": 1}]),
    "an address": (EMAIL, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c", "a" * 65 + "@c.de"]),
    "a password": (pattern(r"^(?=.*\d)(?!.*\s).{2,4}$"), ["a1"], ["ab", "a 1", "a1234"]),
    "not blank": (pattern(r"^(?!\s*$).+"), [" a"], ["", "  "]),
    "not a word": (pattern("^(?!no$|x-)"), ["", "n", "now", "x"], ["no", "x-a"]),
    "JavaScript": (pattern(r"^[\w-.]\<{a}[^]\ud83d\ude00$"), ["-<{a}\n😀"], ["!<{a}\n😀"]),
    "Python": (pattern(r"\A(?P<x>[]a]){,2}\Z"), ["", "]a"], ["aaa"]),
    "a dot": (pattern("^.$"), ["é"], ["\r", "\n"]),
    "a dot for any character": (pattern("(?s)^.(?-s:.).$"), ["\na\n"], ["a\na"]),
    "such a dot in one group": (pattern("^(?s:(.).).$"), ["\n\na"], ["aa\n"]),
    "POSIX classes": (pattern("^[[:alpha:]_][^[:punct:][:space:]]$"), ["a1"], ["1a", "a]", "a "]),
    "a space in a count": (pattern("^a{1, 2}$"), ["a", "aa"], ["aaa", "a{1, 2}"]),
    "empty lists": ({"allOf": [], "prefixItems": [], "items": False}, [[]], [[1]]),
    "an unknown format": (of_format("colour"), ["teal"], [1]),
    "dates": (of_format("date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "times": (of_format("date-time"), ["2024-02-29T10:00:59Z"], ["2024-01-01T10:00:60Z"]),
    "links": (of_format("uri-reference"), ["a/b:c", "x:y#z"], ["1:b", "a b", "a#b#c"]),
    "one key or the other": (
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [A, B],
        [{}, AB],
    ),
    "an optional choice is no tag": (
        {"oneOf": [measure("a", "m", "km"), measure("b", "g", "kg")]},
        [A, B, A | {"unit": "km"}],
        [A | {"unit": "kg"}],
    ),
    "overlapping numbers": (INTEGER | {"oneOf": [{"minimum": 2}, {"maximum": 3}]}, [1, 4], [2, 3]),
    "not a value": ({"not": {"enum": ["ab", 3, None]}}, ["a", "abc", 2, True], ["ab", 3, None]),
    "not both": (ABC | {"not": {"required": ["a", "b"]}}, [{}, A, B], [AB]),
    "zod's never": (closed(a={"not": {}}, b=NULL), [B], [A]),
    "dependencies": (ABC | {"dependencies": {"a": ["b"], "c": False}}, [B, AB], [A, ALL]),
    "if": (
        {"if": STRING, "then": {"maxLength": 1}, "else": NULL},
        ["a", None],
        ["ab", 1],
    ),
    "an if for each tag": (
        closed(tag={"enum": list(range(12))}, size=INTEGER)
        | {"required": ["tag"]}
        | {"allOf": [when(i, {"properties": {"size": {"const": i}}}) for i in range(12)]},
        [{"tag": 11, "size": 11}, {"tag": 0}],
        [{"tag": 11, "size": 0}],
    ),
    "a set": (
        {"type": "array", "items": {"enum": list("abcde")}, "uniqueItems": True},
        [[], list("edcba")],
        [list("aba")],
    ),
    "at least two": (ABC | {"minProperties": 2}, [AB, ALL], [{}, B]),
    "at most two": (ABC | {"maxProperties": 2}, [{}, AB], [ALL]),
    "at least one of any": ({"properties": {"a": NULL}, "minProperties": 1}, [A, B], [{}]),
    "unevaluated keys": (
        {"allOf": [{"properties": {"a": NULL}}], "unevaluatedProperties": False},
        [A],
        [AB],
    ),
    "a reference with more beside it": (
        {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
        [{"next": {"next": {"id": 1}, "id": 2}}],
        [{"next": {"next": {}, "id": 2}}],
    ),
    "int64": (
        INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        [2**63 - 1, 1_700_000_000_000_000_001],
        [2**64],
    ),
    "llguidance's options": ({"x-guidance": {"lenient": True}, "not": NULL}, [1], [None]),
    "draft 4: bounds": (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    "draft 4: a tuple": ({"items": [NULL], "additionalItems": False}, [[None]], [[1], [None] * 2]),
    "draft 4: ids": (
        DRAFT_4
        | {"id": "urn:x:root", "items": {"$ref": "#n"}, "definitions": {"n": {"id": "#n"} | NULL}},
        [[None]],
        [[1]],
    ),
    "draft 4 with later keywords": (DRAFT_4 | {"const": 1}, [1], [2]),
    "draft 3: required": ({"properties": {"a": NULL | {"required": True}}}, [A], [{}]),
    "OpenAPI's components": (
        {"$ref": "#/components/a~1b%20c/0", "components": {"a/b c": [NULL]}},
        [None],
        [1],
    ),
}
LEFT_TO_THE_CHECK = {
    "distinct strings": ({"items": STRING, "uniqueItems": True}, [["a", "b"]], [["a", "a"]]),
    "contains": ({"contains": NULL}, [[1, None]], [[1]]),
    "not an integer": ({"oneOf": [INTEGER, {"type": "number"}]}, [1.5], [1]),
    "a back reference": (pattern(r"^(.)\1$"), ["aa"], ["ab"]),
    "a look-behind": (pattern(r"(?<!a)b\b"), ["cb"], ["ab", "bc"]),
    "overlapping key patterns": (
        {"patternProperties": {"a": INTEGER, "b": {"minimum": 2}}},
        [{"ab": 2, "b": "x"}],
        [{"ab": 1}],
    ),
    "float32": ({"type": "number", "maximum": 3.4e38}, [6e23], [4e38]),
}


@pytest.mark.parametrize("name", [*ENFORCED_BY_THE_MASK, *LEFT_TO_THE_CHECK])
def test_schemas_as_people_write_them(name):
    schema, good, bad = (ENFORCED_BY_THE_MASK | LEFT_TO_THE_CHECK)[name]
    judge = Judge(schema)
    for text in map(as_text, good):
        assert judge.mask_allows(text) and judge.check_passes(text), text
    for text in map(as_text, bad):
        assert not judge.check_passes(text), text
        assert judge.mask_allows(text) == (name in LEFT_TO_THE_CHECK), text


@pytest.mark.parametrize("keywords", [*itertools.permutations(["properties", "allOf", "anyOf"])])
def test_properties_come_in_the_order_in_which_they_are_written(keywords):
    schema = {k: {k: NULL} if k == "properties" else [{"properties": {k: NULL}}] for k in keywords}
    judge = Judge(schema)
    for order in itertools.permutations(keywords):
        assert judge.mask_allows(as_text(dict.fromkeys(order))) == (order == keywords)


@pytest.mark.parametrize("seed", range(2))
def test_the_check_agrees_with_another_validator_and_the_mask_loses_no_answer(seed):
    rng, num_invalid, num_masked = random.Random(seed), 0, 0
    for schema in (tangled_schema(rng) for _ in range(60)):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        values = [small_value(rng) for _ in range(12)]
        try:
            judge = Judge(schema)
        except ValueError:
            assert not any(map(is_valid, values)), schema
            continue
        for value in values:
            assert judge.check_passes(as_text(value)) == is_valid(value), (schema, value)
            is_object = isinstance(value, dict)
            orders = map(dict, itertools.permutations(value.items())) if is_object else [value]
            is_allowed = any(judge.mask_allows(as_text(each)) for each in orders)
            assert is_allowed or not is_valid(value), (schema, value)
            num_invalid += not is_valid(value)
            num_masked += not is_allowed
    assert num_masked > 0.75 * num_invalid > 100


class Strict(pydantic.BaseModel, extra="forbid"):
    pass


class Bus(Strict):
    wheels: Literal[6] = 6  # it tells the branches apart too, but pydantic reads only `kind`
    kind: Literal["bus"] = "bus"


class Truck(Strict):
    wheels: Literal[8] = 8
    kind: Literal["truck"] = "truck"
    load: "Vehicle | None" = None


Vehicle = Annotated[Bus | Truck, pydantic.Field(discriminator="kind")]


class Van(Strict):
    kind: Literal["van", "minivan"] = "van"


class Trip(Strict):
    vehicle: Vehicle
    spare: Annotated[Bus | Van, pydantic.Field(discriminator="kind")]
    day: datetime.date
    start: datetime.datetime
    ticket: pydantic.UUID4
    stops: set[Literal["north", "south"]]
    seats: dict[Literal["front", "back"], bool]


def test_pydantic_reads_every_answer_to_its_schema():
    judge, rng, kinds = Judge(Trip), random.Random(0), set()
    for text in (judge.random_answer(rng) for _ in range(40)):
        judge.check(text)
        kinds.add(type(Trip.model_validate_json(text).vehicle))
    assert kinds == {Bus, Truck}


def test_every_answer_to_a_pattern_with_look_aheads_is_an_address():
    judge, rng = Judge(EMAIL), random.Random(0)
    for text in (judge.random_answer(rng) for _ in range(40)):
        judge.check(text)
        assert re.search(EMAIL["pattern"], json.loads(text))


def test_the_masks_dates_are_the_calendars():
    judge = Judge(of_format("date"))
    for year, month, day in itertools.product(
        [0, 4, 1900, 2000, 2023, 2024], range(14), range(27, 33)
    ):
        try:
            is_real = bool(datetime.date(year, month, day))
        except ValueError:
            is_real = False
        assert judge.mask_allows(f'"{year:04}-{month:02}-{day:02}"') == is_real


@pytest.mark.parametrize(
    ("schema", "text", "words"),
    [
        ({"multipleOf": 0.1}, "0.3", None),
        ({"multipleOf": 0.01}, "19.99", None),
        ({"maximum": 1}, "1.00000000000000000001", "greater than the maximum"),
        ({"exclusiveMaximum": 1}, "0.99999999999999999999", "numbers are floats"),
        ({"exclusiveMinimum": 0}, "1e-400", "numbers are floats"),
        ({"maximum": 2**53}, str(2**53 + 1), "greater than the maximum"),
        ({"uniqueItems": True}, "[1, true]", None),
        ({"uniqueItems": True}, "[1, 1.0]", "non-unique"),
        ({}, '[{"a": 1, "\\u0061": 2}]', "repeats the key 'a'"),
        ({}, "1e" + "9" * 30, "exponent is too large"),
        ({}, "NaN", "not valid JSON"),
        ({}, "[" * 100_000, "not valid JSON"),
        ({"properties": {"a": {"items": NULL}}}, '{"a": [null, 1]}', "at /a/1, 1 is not of type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failed_check_says_why(schema, text, words):
    if words is None:
        return schema_check(schema)(text)
    with pytest.raises(ValueError, match=words):
        schema_check(schema)(text)


def doubling(levels):
    """Each level tries the next twice, on the same value."""
    links = [{"$ref": f"#/$defs/{i + 1}"} for i in range(levels)]
    twice = [{"allOf": [link | {"minLength": 1}, link | {"maxLength": 99}]} for link in links]
    return {"$ref": "#/$defs/0", "$defs": dict(enumerate([*twice, INTEGER]))}


BACKTRACKS = r"^(a|a?)+\1(?<!b)$"


@pytest.mark.parametrize("schema", [{"not": pattern(BACKTRACKS)}, doubling(60)])
def test_a_check_that_would_take_years_is_given_up(schema, monkeypatch):
    check = schema_check(schema)
    monkeypatch.setattr(json_schema, "CHECK_SECONDS", 0.2)
    with pytest.raises(ValueError, match="could not be checked within"):
        check(as_text("a" * 60 + "!"))
    monkeypatch.undo()
    schema_check(NULL)("null")


def test_a_schema_too_tangled_for_one_mask_gets_a_looser_one():
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]
    judge = Judge({"type": "object", "properties": {"id": INTEGER}, "allOf": either})
    assert judge.mask_allows('{"id": 1}') and not judge.mask_allows('{"id": "1"}')
    assert not judge.check_passes('{"id": 1}')
    judge.check(as_text({f"a{i}": 0 for i in range(30)}))


def test_another_file_is_never_fetched(tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    (tmp_path / "null.json").write_text(as_text(NULL))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/null.json"
        for reference in (url, (tmp_path / "null.json").as_uri()):
            with pytest.raises(ValueError, match="never fetched"):
                schema_check({"not": {"$ref": reference}})
        schema_check({"$schema": url, "$id": url} | NULL)("null")
        server.shutdown()
    assert not asked


def test_a_schema_is_prepared_once(monkeypatch):
    jobs, run = [], worker.run
    monkeypatch.setattr(worker, "run", lambda *job: jobs.append(job) or run(*job))
    schema = {"const": "once"}
    threads = [
        threading.Thread(target=each, args=[schema]) for each in [schema_rule, schema_check] * 4
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(jobs) == 1
