"""Constrained decoding in the library."""

import itertools
import json
import math
import random
import re
import threading
from types import SimpleNamespace

import jsonschema
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from minipaged import SamplingParams, StructuredOutputsParams
from minipaged.config import DEFAULT_MODEL
from minipaged.parity import load_reference
from minipaged.sampling import cache, grammar, trial
from minipaged.sampling import constraint as masks
from minipaged.sampling.structured import check_of, checked_grammar
from support.harness import as_prompt, drain, generate, greedy, harsh_llm, run_python
from support.replies import Script
from support.schemas import random_schema
from support.tiny import byte_tokenizer, tiny_model

END = 1
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def make_llm(**options):
    model = tiny_model("llama", eos_token_id=END)
    return harsh_llm(model, tokenizer=byte_tokenizer(), **{"num_blocks": 512} | options)


@pytest.fixture(scope="module")
def llm():
    return make_llm()


def token(character):
    (token_id,) = byte_tokenizer().encode(character, add_special_tokens=False)
    return token_id


def sampled(constraint, **options):
    options = {"temperature": 4, "seed": 0, "n": 8, "max_tokens": 300} | options
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **options)


def answers(llm, constraint, **options):
    llm.steps.clear()
    return llm.generate("Hi", sampled(constraint, **options), use_tqdm=False)[0].outputs


def assert_all_are_people(outputs):
    for output in outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), PERSON)


@pytest.mark.parametrize("seed", range(3))
def test_no_finished_answer_breaks_a_generated_schema(llm, seed):
    rng = random.Random(seed)
    schemas = [random_schema(rng) for _ in range(60)]
    params = [sampled({"json": each}, n=4, seed=rng.getrandbits(32)) for each in schemas]
    llm.steps.clear()
    finished = set()
    for schema, result in zip(schemas, llm.generate(["Hi"] * 60, params), strict=True):
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        for output in (output for output in result.outputs if output.finish_reason == "stop"):
            validator.validate(json.loads(output.text))
            finished.add((result.request_id, output.text))
    assert len(finished) > 150


def hugging_face_under_a_mask(model, prompt, allowed_after):
    prompt = torch.tensor([prompt])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=120,
        prefix_allowed_tokens_fn=lambda _, ids: allowed_after(ids[prompt.shape[1] :].tolist()),
    )
    return output[0, prompt.shape[1] :].tolist()


def llguidance_alone(tokenizer, vocab_size, lark):
    """The mask from a fresh matcher at every position, with none of our code."""
    from llguidance import LLMatcher, hf

    vocabulary = hf.from_tokenizer(tokenizer, n_vocab=vocab_size)

    def allowed_after(output):
        matcher = LLMatcher(vocabulary, lark + '\n%llguidance {"no_forcing": true}')
        assert matcher.consume_tokens(output)
        return [token_id for token_id, bias in enumerate(matcher.compute_logit_bias()) if bias]

    return allowed_after


OPTIONS = {"whitespace_pattern": r"[ \t]{1,2}|\r?\n[ \t]{0,32}", "json_allowed_escapes": 'nrbtf\\"'}
PERSON_LARK = "start: %json " + json.dumps(PERSON | {"x-guidance": OPTIONS})


@pytest.mark.parametrize(
    "name", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)]
)
def test_a_greedy_answer_is_hugging_faces_under_the_same_mask(name):
    model, tokenizer = tiny_model("llama", eos_token_id=END), byte_tokenizer()
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    llm = make_llm(attention_backend=name, device=device, dtype="float32", num_blocks=16)
    cases = [({"regex": "[a-z]{5}[0-9]{2}"}, "start: /[a-z]{5}[0-9]{2}/")]
    if name != "triton":  # the interpreter is slow
        cases.append(({"json": PERSON}, PERSON_LARK))
    for constraint, lark in cases:
        prompt = tokenizer.encode("Who?")
        expected = hugging_face_under_a_mask(model, prompt, llguidance_alone(tokenizer, 263, lark))
        ours = generate(llm, prompt, greedy(120, structured_outputs=constraint))
        assert ours.token_ids == expected and expected[-1] == END
        assert generate(llm, prompt, greedy(3)).token_ids != expected[:3]


@pytest.mark.hub
def test_the_same_with_a_real_model_and_tokens_of_many_characters():
    tokenizer, model = AutoTokenizer.from_pretrained(DEFAULT_MODEL), load_reference(DEFAULT_MODEL)
    llm, prompt = harsh_llm(DEFAULT_MODEL), tokenizer.encode("A girl of nine, as JSON: ")
    allowed_after = llguidance_alone(tokenizer, len(tokenizer), PERSON_LARK)
    ours = generate(llm, prompt, greedy(120, structured_outputs={"json": PERSON}))
    assert ours.token_ids == hugging_face_under_a_mask(model, prompt, allowed_after)
    assert_all_are_people([ours])
    assert len(ours.token_ids) < len(ours.text)


class Person(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=6)
    age: int = pydantic.Field(ge=0, le=120)


@pytest.mark.parametrize("schema", [PERSON, json.dumps(PERSON), Person])
def test_a_schema_is_a_dict_a_string_or_a_class(llm, schema):
    assert_all_are_people(answers(llm, {"json": schema}))


AWKWARD = ["yes", "yes!", 'a"b\\c/', "君\n🦊", "<s>", "a</s>", "\x00\x7f"]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{2}/[ぁ-ん]\n?"}, "[0-9]{2}/[ぁ-ん]\n?"),
        ({"choice": AWKWARD}, "|".join(map(re.escape, AWKWARD))),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"[xy]|\(+[xy]\)+"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, r"\d\+\d"),
    ],
)
def test_the_other_kinds(llm, constraint, pattern):
    outputs = answers(llm, constraint, n=64, temperature=50)
    assert all(o.finish_reason == "stop" and re.fullmatch(pattern, o.text) for o in outputs)
    texts = {output.text for output in outputs}
    assert len(texts) > 2 and texts >= set(constraint.get("choice", ()))


def test_any_json_object(llm):
    outputs = answers(llm, {"json_object": True}, logit_bias={token('"'): 9, token("}"): 5}, n=32)
    values = [json.loads(output.text) for output in outputs if output.finish_reason == "stop"]
    assert {type(value) for value in values} == {dict} and any(values)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_preemption_company_and_streaming_change_nothing(llm, mode):
    params = sampled({"json": PERSON}, n=4)
    expected = [output.token_ids for output in answers(llm, {"json": PERSON}, n=4)]
    assert len(set(map(tuple, expected))) == 4
    crowded = make_llm(num_blocks=30, block_size=4, preemption_mode=mode)
    results = crowded.generate(["Hi", "Other", "Hi"], [params, greedy(30), params])
    assert crowded.engine.stats().preemptions > 0
    assert [[o.token_ids for o in results[i].outputs] for i in (0, 2)] == [expected] * 2
    assert results[1].outputs[0].token_ids == generate(llm, "Other", greedy(30)).token_ids
    streamed = "".join(llm.stream("Hi", sampled({"json": PERSON}, n=1)))
    assert streamed == results[0].outputs[0].text


@pytest.mark.parametrize("space", ["\n", " ", "\t"])
def test_whitespace_is_bounded(llm, space):
    outputs = answers(llm, {"json": PERSON}, logit_bias={token(space): 100})
    assert_all_are_people(outputs)
    assert all(space in output.text for output in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {END: 100}},
        {"logit_bias": {END: -math.inf}},
        {"min_tokens": 250},
        {"ignore_eos": True},
        {"stop_token_ids": [token("}"), token('"'), token("a")]},
        {"stop_token_ids": [token("}"), 0], "min_tokens": 250},
        {"stop": ['"', "}", "age"]},
        {"stop": "}", "include_stop_str_in_output": True},
        {"allowed_token_ids": range(2, 258)},
    ],
)
def test_it_never_ends_early_and_always_has_a_token_to_draw(llm, options):
    assert_all_are_people(answers(llm, {"json": PERSON}, **options))


def test_a_model_with_no_end_token_stops_when_the_grammar_does(tiny_folder):
    assert_all_are_people(answers(harsh_llm(tiny_folder), {"json": PERSON}))


def test_ends_work_wherever_the_constraint_is_satisfied(llm):
    words, often = {"regex": "[ab]( [ab]){2,}"}, {token(" "): 50}
    for stop in ({"stop": " "}, {"stop_token_ids": [token(" ")]}):
        outputs = answers(llm, words, logit_bias=often, **stop)
        assert {(len(o.text), o.finish_reason) for o in outputs} == {(5, "stop")}
    outputs = answers(llm, {"regex": "a+"}, logit_bias={END: 50}, min_tokens=4)
    assert {output.text for output in outputs} == {"aaaa"}


def test_a_stop_token_is_not_added_to_a_finished_answer(llm):
    options = {"stop_token_ids": [token(".")], "logit_bias": {token("."): 99}}
    outputs = answers(llm, {"regex": "7+"}, include_stop_str_in_output=True, **options)
    assert {output.text for output in outputs} == {"7"}


def test_an_escape_cannot_spell_a_listed_key_again(llm):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    for key, is_possible in [("b", True), ("a", False), ("\\u0061", False)]:
        text = f'{{"a": 1, "{key}": "x"}}'
        params = greedy(40, structured_outputs={"json": schema}, logits_processors=[Script(text)])
        assert (generate(llm, "Hi", params).text == text) == is_possible
    assert json.loads(answers(llm, {"json": {"const": "\x01"}})[0].text) == "\x01"


@pytest.mark.parametrize(("seconds", "ending"), [(0.019, "stop"), (0.1, "error")])
def test_slow_masks_fail_their_own_request(llm, monkeypatch, seconds, ending):
    clock = SimpleNamespace(thread_time=itertools.count(step=seconds).__next__)
    monkeypatch.setattr(masks, "time", clock)
    llm.steps.clear()
    llm.engine.add_request("slow", "Hi", sampled({"regex": "a{200}"}, n=2))
    llm.engine.add_request("plain", "Hi", greedy(40, ignore_eos=True))
    results = drain(llm.engine)
    assert [o.finish_reason for o in results["slow"].outputs] == [ending] * 2
    assert results["plain"].outputs[0].finish_reason == "length"


def test_max_tokens_gives_length_unless_the_answer_is_whole(llm):
    for max_tokens, expected in [(2, ("ab", "length")), (3, ("abc", "stop"))]:
        (output,) = answers(llm, {"choice": ["abc"]}, max_tokens=max_tokens, n=1)
        assert (output.text, output.finish_reason) == expected


def test_allowed_token_ids(llm):
    model, allowed = tiny_model("llama", eos_token_id=END), list(range(40, 60))
    expected = hugging_face_under_a_mask(model, [5, 6], lambda _: allowed)
    assert generate(llm, [5, 6], greedy(120, allowed_token_ids=allowed)).token_ids == expected
    odd = [token("1"), token("3"), token("x"), END]
    outputs = answers(llm, {"regex": "[0-9]{4}"}, allowed_token_ids=odd)
    assert set("".join(output.text for output in outputs)) == {"1", "3"}
    with pytest.raises(ValueError, match="ruled out"):
        answers(llm, {"regex": "2"}, allowed_token_ids=odd)


def test_bad_words(llm):
    letters = {"regex": "[abc]{40}"}
    assert all(
        word in "".join(o.text for o in answers(llm, letters)) for word in ("c", "ab", "bba")
    )
    text = "|".join(o.text for o in answers(llm, letters, bad_words=["c", "aba", "bbb"]))
    assert not re.search("c|aba|bbb", text) and "ab" in text and "bb" in text


@pytest.mark.hub
def test_a_bad_word_is_banned_after_a_space_too():
    llm, prompt = harsh_llm(DEFAULT_MODEL), "The capital of France is"
    assert "Paris" in generate(llm, prompt, greedy(4)).text
    assert "Paris" not in generate(llm, prompt, greedy(4, bad_words=["Paris"])).text


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain_of_references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}


REFUSED = [
    ({"json": {"not": {}}}, "Unsatisfiable"),
    ({"json": {"oneOf": [{"type": "null"}, {"type": "null"}]}}, "Unsatisfiable schema"),
    ({"json": {"properties": {"a": {"minimum": "3"}}}}, "not valid: at /properties/a/minimum"),
    ({"json": {"type": "text"}}, "not valid: at /type"),
    ({"json": {"pattern": "a("}}, "not valid: at /pattern"),
    ({"json": {"$ref": "#/$defs/missing"}}, "points to nothing"),
    ({"json": {"$schema": "http://json-schema.org/draft-03/schema#", "extends": {}}}, "extends"),
    ({"json": {"enum": [2**60 + 1]}}, "enum"),
    ({"json": {"minimum": 2**60 + 1}}, "minimum"),
    ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
    ({"json": {"$ref": "#"}}, "no text satisfies"),
    ({"json": {"$ref": "other.json"}}, "other.json"),
    ({"json": {"maximum": math.nan}}, "NaN"),
    ({"json": {"const": {1, 2}}}, "not JSON"),
    ({"json": "{"}, "not JSON"),
    ({"json": "[]"}, "JSON object"),
    ({"json": nested(64)}, "at most 64 deep"),
    ({"json": "[" * 100_000}, "not JSON"),
    ({"json": {"description": "x" * 500_000}}, "500000"),
    ({"json": chain_of_references(9000)}, "too deep to compile"),
    ({"regex": "a("}, "unclosed group"),
    ({"regex": "\ud800"}, "valid Unicode"),
    ({"choice": []}, "non-empty list"),
    ({"choice": "yes"}, "list of strings"),
    ({"choice": ["a", 1]}, "A choice"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "root ::= ("}, "GBNF"),
    ({"json_object": "yes"}, "True or False"),
    ({}, "exactly one"),
    ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ({"regexp": "a"}, "Did you mean 'regex'"),
]


@pytest.mark.parametrize(("constraint", "words"), REFUSED, ids=[case[1] for case in REFUSED])
def test_a_refusal_names_its_cause_and_queues_nothing(llm, constraint, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        llm.generate(["a", "b"], [greedy(2), greedy(2, structured_outputs=constraint)])
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [263]},
        {"bad_words": "word"},
        {"bad_words": [" "]},
        {"structured_outputs": "json"},
    ],
)
def test_bad_mask_fields(llm, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        llm.generate("a", SamplingParams(**options))


def test_schemas_as_other_programs_write_them(llm):
    int64 = {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}
    tags = {"type": "array", "uniqueItems": False, "maxItems": 0, "default": [{"x-guidance": 1}]}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"const": int64, "x-guidance": tags, "not": {"$ref": "#/definitions/n"}},
        "required": ["const", "x-guidance", "not"],
        "additionalProperties": False,
        "definitions": {"n": {"type": "null", "description": "nothing"}},
    }
    for output in answers(llm, {"json": schema}):
        jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize(
    "schema", [nested(63), chain_of_references(100), optional_properties(1000)]
)
def test_large_schemas_within_the_limits_run(llm, schema):
    assert len(answers(llm, {"json": schema}, max_tokens=8)[0].token_ids) > 1


def test_a_grammar_that_fails_while_masking_fails_only_its_answer(llm, monkeypatch):
    monkeypatch.setattr(trial, "MOST_ITEMS_IN_ROW", 50)
    lark = 'start: "b" | "a" many\nmany: ' + " | ".join(f'"x" "{i}"' for i in range(100))
    expected = generate(llm, "Hi", greedy(9)).token_ids
    params = [sampled({"grammar": lark}, temperature=50, n=16), greedy(9)]
    wide, plain = llm.generate(["Hi", "Hi"], params)
    assert plain.outputs[0].token_ids == expected
    assert {(o.text[0], o.finish_reason) for o in wide.outputs} == {("a", "error"), ("b", "stop")}
    assert all("The constraint failed" in o.stop_reason for o in wide.outputs if o.text[0] == "a")
    assert llm.engine.stats().used_blocks == 0


def test_45_optional_properties_of_which_one_is_needed(llm):
    schema = optional_properties(45) | {"minProperties": 1, "additionalProperties": False}
    for output in answers(llm, {"json": schema}, logit_bias={token("}"): 50}):
        assert output.finish_reason == "stop" and len(json.loads(output.text)) == 1


DISTINCT_DIGITS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 1},
    "minItems": 2,
    "maxItems": 2,
    "uniqueItems": True,
}


def test_an_answer_that_fails_its_check_harms_no_other(llm):
    params = [sampled({"json": DISTINCT_DIGITS}, temperature=50, n=16), greedy(9)]
    checked, plain = llm.generate(["Hi", "Hi"], params)
    assert plain.outputs[0].finish_reason == "length"
    endings = {(len(set(json.loads(o.text))), o.finish_reason) for o in checked.outputs}
    assert endings == {(1, "error"), (2, "stop")}
    assert all("non-unique" in o.stop_reason for o in checked.outputs if o.finish_reason == "error")
    assert llm.engine.stats().used_blocks == 0


@pytest.mark.parametrize(
    ("options", "tail"),
    [
        ({}, ""),
        ({"stop": "7"}, "7"),
        ({"stop_token_ids": [token("7")]}, "7"),
        ({"stop": "never"}, ""),
        ({"stop": "2 "}, ""),  # so the text's end is held back
    ],
)
def test_every_way_to_stop_is_checked(llm, options, tail):
    odd = {"json": {"type": "integer", "not": {"multipleOf": 2}}}
    for text, ending in [("11", "stop"), ("12", "error")]:
        params = greedy(
            9, structured_outputs=odd, logits_processors=[Script(text + tail)], **options
        )
        output = generate(llm, "Hi", params)
        assert (output.text, output.finish_reason) == (text, ending)


@pytest.mark.parametrize("options", [{"max_tokens": 5}, {"ignore_eos": True}])
def test_an_answer_that_ends_with_its_grammar_is_checked(llm, options):
    options |= {"n": 1, "logits_processors": [Script("[1,1]")]}
    (output,) = answers(llm, {"json": DISTINCT_DIGITS}, **options)
    assert (output.text, output.finish_reason) == ("[1,1]", "error")


def test_speculation_changes_no_verdict(llm):
    guessing = make_llm(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    prompt, spaces = "[0,0] [0,1] [1,1] [1,0]", [token(each) for each in " \t\r\n"]
    params = sampled({"json": DISTINCT_DIGITS}, logit_bias=dict.fromkeys(spaces, -100), n=1)
    endings = set()
    for params.seed in range(12):
        plain, guessed = (generate(each, prompt, params) for each in (llm, guessing))
        assert plain == guessed
        endings.add(plain.finish_reason)
    assert endings == {"stop", "error"} and guessing.engine.stats().accepted_tokens > 0


def test_a_grammar_with_a_check_of_its_own(llm):
    def check(text):
        if text != "yes":
            raise ValueError(f"It said {text}.")

    structured = checked_grammar('start: "yes" | "no"', check)
    params = SamplingParams(structured_outputs=structured, temperature=50, n=16, seed=0)
    endings = {(o.finish_reason, o.stop_reason) for o in llm.generate("Hi", params)[0].outputs}
    assert endings == {("stop", None), ("error", "It said no.")}
    assert check_of(structured) is check and check_of(StructuredOutputsParams(regex="a")) is None


def test_slow_checks_use_up_their_requests_time(llm, monkeypatch):
    clock, checked = SimpleNamespace(seconds=0), []

    def slow_check(text):
        clock.seconds += 0.9
        checked.append(text)

    monkeypatch.setattr(masks.worker, "processor_time", lambda: clock.seconds)
    params = SamplingParams(structured_outputs=checked_grammar('start: "a"', slow_check), n=50)
    endings = [output.finish_reason for output in llm.generate("Hi", params)[0].outputs]
    assert len(checked) == 3 and endings == ["stop"] * 3 + ["error"] * 47


def test_a_slow_compile_is_given_up(llm, monkeypatch):
    monkeypatch.setattr(trial, "COMPILE_SECONDS", 0)
    for constraint in ({"regex": "a" * 5000}, {"json": {"const": "slow"}}):
        with pytest.raises(ValueError, match="seconds to compile"):
            answers(llm, constraint)


def test_compiled_grammars_are_cached_within_a_bound(llm):
    compile_ = llm.engine.validator.grammars.compile
    first = compile_('start: "first"')
    assert compile_('start: "first"') is first
    for number in range(cache.CACHED_SMALL):
        compile_(f'start: "{number}"')
    assert compile_('start: "first"') is not first


def test_other_calls_run_while_equal_schemas_compile_once(llm, monkeypatch):
    is_compiling, may_finish, compiled, outputs = threading.Event(), threading.Event(), [], []
    compile_, names = grammar._compile, [f"name {i}" for i in range(5000)]

    def slow_compile(vocabulary, lark):
        if names[-1] in lark:
            compiled.append(lark)
            is_compiling.set()
            may_finish.wait(60)
        return compile_(vocabulary, lark)

    def ask(schema):
        outputs.extend(answers(llm, {"json": schema}, n=1))

    monkeypatch.setattr(grammar, "_compile", slow_compile)
    equal = [{"enum": names}, {"enum": names}, json.dumps({"title": "A", "enum": names}, indent=1)]
    threads = [threading.Thread(target=ask, args=[schema]) for schema in equal]
    for thread in threads:
        thread.start()
    assert is_compiling.wait(60)
    assert answers(llm, {"choice": ["meanwhile"]})[0].text == "meanwhile" and not outputs
    may_finish.set()
    for thread in threads:
        thread.join()
    assert len(compiled) == 1 and [json.loads(each.text) in names for each in outputs] == [True] * 3


def test_tokenizers_that_cannot_be_used():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    for tokenizer, problem in [
        (PreTrainedTokenizerFast(tokenizer_object=words), "cannot use this tokenizer"),
        (None, "needs a tokenizer"),
    ]:
        options = {"tokenizer": tokenizer} if tokenizer else {}
        llm = harsh_llm(tiny_model("llama"), **options)
        with pytest.raises(ValueError, match=problem):
            llm.generate(as_prompt([1]), sampled({"regex": "a"}))
        assert generate(llm, [1], greedy(2, allowed_token_ids=[7])).token_ids == [7, 7]


def test_a_sentencepiece_style_tokenizer_gains_no_space():
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = LlamaTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[("▁", "a")])
    llm = harsh_llm(tiny_model("llama", eos_token_id=2), tokenizer=tokenizer)
    choices = ["a a", " a", "君 a"]
    assert {o.text for o in answers(llm, {"choice": choices}, n=32, temperature=50)} == set(choices)


def test_the_engine_runs_without_llguidance_or_the_validator(tiny_folder):
    script = "import sys; sys.modules.update(llguidance=None, jsonschema_rs=None)\n"
    script += "from minipaged import LLM\n"
    script += f"LLM({str(tiny_folder)!r}, attention_backend='reference').generate('Hi')"
    run = run_python("-c", script)
    assert run.returncode == 0, run.stderr
