"""A tokenizer, its chat templates and its end tokens, from a GGUF file's metadata."""

import inspect
import io
import json
import random
import textwrap

import pytest
import sentencepiece
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast

from minipaged import SamplingParams
from minipaged.config import DEFAULT_MODEL
from minipaged.loading.gguf.end_tokens import end_token_ids
from minipaged.loading.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from minipaged.text.gguf_tokenizer import build_tokenizer
from minipaged.text.turn_writer import chat_prompt
from support.harness import harsh_llm
from support.tiny import tiny_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
ADDED = {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER_DEFINED}
HI = [{"role": "user", "content": "Hi"}]


def changed(metadata, **keys):
    """None removes a key."""
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def described(model, typed, **keys):
    return changed({}, model=model, tokens=list(typed), token_type=list(typed.values()), **keys)


def byte_level(more=None, **keys):
    normal = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "bc", "abc"]
    typed = dict.fromkeys(normal, NORMAL) | {"<s>": CONTROL} | ADDED | (more or {})
    defaults = {"pre": "qwen2", "merges": ["a b", "b c"], "bos_token_id": len(normal)}
    return described("gpt2", typed, **defaults | keys)


def with_spaces(model, **keys):
    typed = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | ADDED
    typed |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    typed |= dict.fromkeys(["▁a", "a", "▁", "▁▁", "▁▁▁▁", "▁▁▁"], NORMAL)
    scores = [0.0] * (len(typed) - 4) + [-1e9] * 4  # as Llama 2 scores its spaces
    merges = ["▁ a", "▁ ▁"]
    defaults = {"scores": scores, "merges": merges, "bos_token_id": 1, "eos_token_id": 2}
    return described(model, typed, **defaults | keys)


def pieces(metadata, text):
    tokenizer = build_tokenizer(metadata)
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


def texts():
    parts = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "I'LL",
        "'s",
        "12345",
        "é",
        "日本語",
        "🦙",
        "...",
        "\xa0",
    ]
    parts += inspect.getsource(textwrap).split()[:40]
    choose = random.Random(0).choices
    return ["".join(choose(parts, k=1 + i % 9)) for i in range(500)]


@pytest.mark.parametrize("add_prefix", [True, False])
def test_sentencepiece_gives_its_own_ids(add_prefix):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(inspect.getsource(textwrap).splitlines()),
        model_writer=file,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        add_dummy_prefix=add_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * 641
    typed = {model.id_to_piece(i): kind for i, kind in enumerate(types)}
    scores = [model.get_score(i) for i in range(900)]
    metadata = described("llama", typed, scores=scores, add_space_prefix=add_prefix and None)
    tokenizer = build_tokenizer(metadata)
    for text in texts():
        ids = tokenizer.encode(text)
        assert ids == model.encode(text, add_bos=True)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "pre"), [("openai-community/gpt2", "gpt-2"), (DEFAULT_MODEL, "smollm")]
)
def test_byte_level_gives_the_original_ids(name, pre):
    # This class follows tokenizer.json. GPT-2's own class leaves out SmolLM2's split at digits.
    original = PreTrainedTokenizerFast.from_pretrained(name)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    added = original.get_added_vocab()
    typed = {token: CONTROL if token in added else NORMAL for token in tokens}
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    metadata = described("gpt2", typed, pre=pre, merges=list(map(" ".join, merges)))
    tokenizer = build_tokenizer(metadata)
    for text in [*texts(), "a <|endoftext|> b"]:
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| 1234| myCafe|\u0301|s|.|\n|/"),
        ("smollm", "I|'|LL| |1|2|3|4| myCafe|\u0301|s|.|\n|/"),
        ("llama-bpe", "I|'LL| |123|4| myCafe|\u0301s|.\n|/"),
        ("qwen2", "I|'LL| |1|2|3|4| myCafe|\u0301s|.\n|/"),
        ("qwen35", "I|'LL| |1|2|3|4| myCafe\u0301s|.\n|/"),
        ("tekken", "I|'LL| |1|2|3|4| my|Cafe\u0301s|.\n/"),
        ("gpt-4o", "I'LL| |123|4| my|Cafe\u0301s|.\n/"),
        ("seed-coder", "I|'LL| |1|2|3|4| myCafe|\u0301s|.|\n|/"),
        ("deepseek-coder", "I|'|LL| |1|2|3|4| myCafe|\u0301|s|.|\n|/"),
        ("deepseek-llm", "I|'|LL| |1234| myCafe|\u0301|s|.|\n|/"),
    ],
)
def test_each_family_splits_in_its_own_way(pre, words):
    text = words.replace("|", "")
    splitter = build_tokenizer(byte_level(pre=pre)).backend_tokenizer.pre_tokenizer
    assert "|".join(text[a:b] for _, (a, b) in splitter.pre_tokenize_str(text)) == words


def test_merges():
    assert pieces(byte_level(), "abc") == ["ab", "c"]
    assert pieces(byte_level(merges=["b c", "a b", "b c"]), "abc") == ["a", "bc"]
    assert pieces(byte_level(pre="llama-bpe"), "abc") == ["<s>", "abc"]  # it is taken whole


def test_spaces():
    llama, gemma = with_spaces("llama"), with_spaces("gemma4")
    assert pieces(llama, "a<|im_end|>a") == ["<s>", "▁a", "<|im_end|>", "▁a"]
    assert pieces(llama, " a") == ["<s>", "▁", "▁a"]
    assert pieces(llama, " " * 5) == ["<s>", "▁▁▁▁", "▁▁"]
    assert pieces(llama, " " * 4) == ["<s>", "▁▁▁▁", "▁"]
    assert pieces(gemma, "a a<|im_end|>a") == ["<s>", "a", "▁a", "<|im_end|>", "a"]
    phi3 = llama | {"general.name": "Phi-3 Mini"}
    assert pieces(phi3, "<|im_end|>\na") == ["<s>", "<|im_end|>", "▁a"]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (byte_level(), "a"),
        (byte_level(add_bos_token=True), "<s> a"),
        (byte_level(pre="lfm2"), "<s> a"),
        (byte_level(pre="lfm2", add_bos_token=False), "a"),
        (with_spaces("llama", add_bos_token=False, add_eos_token=True), "▁a </s>"),
        (with_spaces("gemma4", add_bos_token=False), "<s> a"),
    ],
)
def test_what_goes_around_a_text(metadata, expected):
    assert pieces(metadata, "a") == expected.split()


def test_a_user_defined_token_is_one_token_and_survives_decoding():
    tokenizer = build_tokenizer(byte_level({"<é>": USER_DEFINED, "<|eot_id|>": NORMAL}))
    ids = tokenizer.encode("<|im_start|><think><é><|eot_id|>")
    assert len(ids) == 4
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think><é>"


def test_an_ordinary_token_that_is_named_as_bos_is_special_only_if_it_is_added():
    bos = byte_level()["tokenizer.ggml.tokens"].index("b")
    assert pieces(byte_level(bos_token_id=bos), "abc") == ["ab", "c"]
    for add_bos, expected in [(False, "b"), (True, "")]:
        tokenizer = build_tokenizer(byte_level(bos_token_id=bos, add_bos_token=add_bos))
        assert tokenizer.decode([bos], skip_special_tokens=True) == expected


def test_padding_is_no_text():
    tokenizer = build_tokenizer(byte_level({"": NORMAL, "<x>": CONTROL, "[PAD265]": UNUSED}))
    assert len(tokenizer) == 265
    assert tokenizer.decode([264, 265]) == "<x>"


def test_named_templates_and_their_tokens():
    metadata = with_spaces("llama") | {
        "tokenizer.chat_template": "{{ bos_token }}plain{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "  {% if tools %}tools{% endif %}",
        "tokenizer.chat_templates": ["tool_use"],
    }
    render = build_tokenizer(metadata).apply_chat_template
    assert render(HI, tokenize=False) == "<s>plain</s>"
    assert render(HI, tools=[{}], tokenize=False) == "<s>tools"
    render = build_tokenizer(changed(metadata, add_bos_token=False)).apply_chat_template
    assert render(HI, tools=[{}], tokenize=False) == "tools"


def test_the_name_of_a_format_is_no_template():
    tokenizer = build_tokenizer(byte_level() | {"tokenizer.chat_template": "chatml"})
    with pytest.raises(ValueError, match="no chat template"):
        chat_prompt(tokenizer, HI)


@pytest.mark.parametrize("metadata", [byte_level(), with_spaces("llama"), with_spaces("gemma4")])
def test_the_engine_chats_with_it(metadata):
    pytest.importorskip("llguidance")
    tokenizer = build_tokenizer(metadata | {"tokenizer.chat_template": CHATML})
    model = tiny_model("llama", vocab_size=len(tokenizer) + 3)
    llm = harsh_llm(model, tokenizer=tokenizer, attention_backend="reference")
    params = SamplingParams(max_tokens=20, structured_outputs={"regex": "é 🦙a"})
    messages = [{"role": "user", "content": "a<|im_end|>a"}]
    result = llm.chat(messages, params, reasoning_effort="none")[0]
    assert result.outputs[0].text == "é 🦙a"
    assert result.prompt_token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
    assert "a<|im_end|>a" in tokenizer.decode(result.prompt_token_ids)


def test_end_tokens():
    def ends(typed, **keys):
        return [list(typed)[i] for i in end_token_ids(described("unheard-of", typed, **keys))]

    qwen = {"</s>": NORMAL, "<|endoftext|>": CONTROL, "<|file_sep|>": CONTROL, "<|im_end|>": NORMAL}
    assert ends(qwen, eos_token_id=3) == ["<|im_end|>", "<|endoftext|>"]
    typed = dict.fromkeys(["</s>", "a", "b", "<|end|>"], CONTROL)
    assert ends(typed, eot_token_id=1, eom_token_id=2) == ["a", "b", "</s>", "<|end|>"]
    assert ends(dict.fromkeys(["<|end|>", "<|return|>"], CONTROL)) == ["<|return|>"]
    assert end_token_ids({"tokenizer.ggml.model": "none"}) == []


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "model must be"),
        (changed(byte_level(), model="bert"), "not 'bert'"),
        (byte_level(pre=None), "pre is None"),
        (byte_level(pre="default"), "pre is 'default'"),
        (byte_level(pre=["qwen2"]), "pre is"),
        (byte_level(merges=None), "merges must be a list"),
        (byte_level(merges=["a c"]), "not 'a c'"),
        (byte_level(merges=["abc"]), "not 'abc'"),
        (byte_level(bos_token_id=263), "from 0 to 262"),
        (byte_level(eos_token_id="2"), "eos_token_id must be an integer"),
        (byte_level(add_bos_token="false"), "True or False"),
        (byte_level(add_eos_token=True), "eos_token_id"),
        (byte_level({"\ud800": NORMAL}), "surrogates"),
        (byte_level({"x": 9}), "from 1 to 6"),
        (changed(byte_level(), tokens=["a", 1]), "tokens must be a list of str"),
        (changed(byte_level(), tokens=["a", "a"], token_type=None, bos_token_id=0), "two ids"),
        (changed(byte_level(), token_type=[NORMAL]), "1 items for 263 tokens"),
        (byte_level() | {"tokenizer.chat_template": 3}, "a string"),
        (with_spaces("gemma4", **{"metaspace.prepend_scheme": "first"}), "not 'first'"),
        (with_spaces("llama", scores=None), "scores must be a list"),
        (with_spaces("llama", scores=[-1000.0] * 268), "which tokens to merge first"),
        (described("llama", dict.fromkeys(["a", "b", "c" * 9999], 1), scores=[1, 2, 3]), "1024"),
    ],
)
def test_what_might_be_misread_is_refused(metadata, cause):
    with pytest.raises(ValueError, match=f"{cause}.*--tokenizer"):
        build_tokenizer(metadata)
