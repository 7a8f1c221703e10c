"""Detokenising, stop strings, chat templates and SentencePiece."""

import json
import random

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from minipaged.loading.source import Source
from minipaged.parity import reference_greedy
from minipaged.text.detokenizer import BROKEN, Detokenizer
from minipaged.text.tokenizer_files import load_tokenizer
from support.harness import as_prompt, forcing, generate, greedy, harsh_llm
from support.tiny import VOCAB_SIZE, byte_tokenizer, tiny_model

FOREST = "鬱蒼とした森🦊"
CORPUS = [
    "good morning to all of you",
    "the morning is good and the sun is warm",
    "夏目漱石の代表作は吾輩は猫である",
    "君達はどう生きるか",
]


@pytest.fixture(scope="module")
def japanese_folder(tmp_path_factory):
    """A GPT-2 whose tokenizer is a bare SentencePiece model that calls itself T5's."""
    folder = tmp_path_factory.mktemp("japanese")
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS * 20),
            model_writer=file,
            model_type="bpe",
            vocab_size=350,
            byte_fallback=True,
            pad_id=3,
            pad_piece="[PAD]",
            control_symbols=["[SEP]"],
            minloglevel=2,
        )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "sep_token": "[SEP]"}
    config = {"tokenizer_class": "T5Tokenizer", "do_lower_case": True, "extra_ids": 0}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special))
    tiny_model("gpt2", vocab_size=360).save_pretrained(folder)
    return folder


def word_tokenizer(pieces, decoder):
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, pieces[0]))
    core.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=pieces[0])


def detokenize(tokenizer, prompt, token_ids):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True, is_text=False)
    return [detokenizer.append(token_id) for token_id in token_ids], detokenizer.flush()


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_no_character_is_broken_wherever_the_text_is_cut(kind, japanese_folder):
    tokenizer = load_tokenizer(Source(japanese_folder, None, False))
    tokenizer = byte_tokenizer() if kind == "bytes" else tokenizer
    text = f"good {FOREST} morning {FOREST}"
    ids = tokenizer.encode(text, add_special_tokens=False)
    for cut in range(1, len(ids)):
        pieces, rest = detokenize(tokenizer, ids[:cut], ids[cut:])  # the prompt ends here
        assert tokenizer.decode(ids[:cut]).rstrip(BROKEN) + "".join(pieces) + rest == text
        pieces, rest = detokenize(tokenizer, [], ids[:cut])  # the answer ends here
        assert BROKEN not in "".join(pieces)
        assert "".join(pieces) + rest == tokenizer.decode(ids[:cut])


def test_random_bytes_stream_as_they_decode():
    tokenizer, rng = byte_tokenizer(), random.Random(0)
    for _ in range(50):
        ids = rng.choices(range(VOCAB_SIZE), k=60)  # some are special, some past the vocabulary
        pieces, rest = detokenize(tokenizer, [0], ids)
        assert "".join(pieces) + rest == tokenizer.decode(ids, skip_special_tokens=True)


def test_llama_style_pieces_keep_their_spaces_and_characters():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pieces = ["</s>", "▁Good", "▁morning", "▁", *(f"<0x{byte:X}>" for byte in "森".encode())]
    tokenizer = word_tokenizer(pieces, decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]))
    rng = random.Random(0)
    for _ in range(100):
        ids = [i for part in rng.choices([[0], [1], [2], [3], [4, 5, 6]], k=30) for i in part]
        for prompt in ([1], [1, 0], [1, 3], [1, *[0] * 20], [4, 5, 6, 4, 5, 6]):
            before = tokenizer.decode(prompt, skip_special_tokens=True)
            whole = tokenizer.decode(prompt + ids, skip_special_tokens=True)
            assert before + "".join(detokenize(tokenizer, prompt, ids)[0]) == whole
    assert detokenize(tokenizer, [1], [4, 5, 6, 4, 5, 6, 4])[1] == BROKEN


def test_a_replacement_character_in_the_prompt_stays_there(tiny_folder):
    llm = harsh_llm(tiny_folder)
    answer = llm.get_tokenizer().encode("ok", add_special_tokens=False)
    assert generate(llm, f"a{BROKEN}", greedy(2, logits_processors=[forcing(answer)])).text == "ok"


PIECES = ["</s>", "one", " tw", "o th", "ree"]


@pytest.mark.parametrize(
    ("tokens", "options", "text", "reason"),
    [
        ([1, 2, 3, 4], {"stop": "two"}, "one ", "two"),
        ([1, 2, 3, 4], {"stop": "two", "include_stop_str_in_output": True}, "one two", "two"),
        ([1, 2, 3, 4], {"stop": ["e two th", "wo"]}, "one t", "wo"),
        ([1, 2, 3, 4], {"stop": "one"}, "", "one"),
        ([1, 2], {"stop": "two"}, "one tw", None),  # held text is flushed at the limit
        ([1, 2, 0], {"stop": "two"}, "one tw", None),  # and at an end token
        ([1, 2, 4], {"stop": "two"}, "one twree", None),
        ([1, 2, 1, 4], {"stop": "one", "min_tokens": 2}, "one tw", "one"),
        ([1, 2, 3], {"stop_token_ids": [2]}, "one", 2),
        ([1, 2, 3], {"stop_token_ids": [2], "include_stop_str_in_output": True}, "one tw", 2),
        ([1, 0, 4], {"ignore_eos": True}, "oneree", None),
        ([1, 0, 4], {"ignore_eos": True, "skip_special_tokens": False}, "one</s>ree", None),
    ],
    ids=str,
)
def test_stopping_streamed_or_not(tokens, options, text, reason):
    tokenizer = word_tokenizer(PIECES, decoders.Fuse())
    llm = harsh_llm(tiny_model("llama", eos_token_id=0), tokenizer=tokenizer)

    def params():
        return greedy(len(tokens), logits_processors=[forcing(tokens)], **options)

    output = generate(llm, [2], params())  # a stop string does not begin in the prompt
    assert (output.text, output.stop_reason) == (text, reason)
    assert "".join(llm.stream(as_prompt([2]), params())) == text


@pytest.mark.parametrize("options", [{}, {"logprobs": 0, "prompt_logprobs": 0}])
def test_a_tokenizer_that_fails_harms_only_that_request(options, monkeypatch):
    tokenizer = word_tokenizer(PIECES, decoders.Fuse())
    engine = harsh_llm(tiny_model("llama"), tokenizer=tokenizer).engine
    for token in (3, 4):
        params = greedy(1, logit_bias={token: 100}, **options)
        engine.add_request(str(token), as_prompt([token, 1, 1]), params)
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **_: "".join(PIECES[:4][i] for i in ids))
    assert [result.outputs[0].finish_reason for result in engine.step()] == ["length", "error"]
    assert engine.stats().used_blocks == 0


def test_chat_uses_the_ids_of_apply_chat_template(tiny_folder):
    llm = harsh_llm(tiny_folder)
    messages = [{"role": "user", "content": "a\nb"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]
    expected = llm.get_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, speaker="robot"
    )
    assert expected.count(0) == 1  # one start token, though the tokenizer would add another
    options = {"chat_template_kwargs": {"speaker": "robot"}}
    for result in llm.chat([messages, in_parts], greedy(9), **options):
        assert result.prompt_token_ids == expected
        assert result.prompt.endswith("robot:")
        assert "".join(llm.stream(messages, greedy(9), **options)) == result.outputs[0].text


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "non-empty list of messages"),
        ("hello", "non-empty list of messages"),
        (["hello"], "A message must be"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
        ([{"role": "a|><|end", "content": "Hi"}], "role"),
        ([{"role": "ghost", "content": "boo"}], "no ghosts"),
    ],
)
def test_bad_conversations(tiny_folder, messages, problem):
    with pytest.raises(ValueError, match=problem):
        harsh_llm(tiny_folder).chat(messages)


def test_a_bare_sentencepiece_model_agrees_with_sentencepiece(japanese_folder):
    expected = sentencepiece.SentencePieceProcessor(str(japanese_folder / "spiece.model"))
    llm = harsh_llm(japanese_folder)
    tokenizer = llm.get_tokenizer()
    for text in ["Good Morning", "夏目漱石の代表作は", FOREST, " two  spaces ", "ＡＢＣ\n①"]:
        (result,) = llm.generate(text, greedy(12), use_tqdm=False)
        ids = expected.encode(text.lower())
        assert result.prompt_token_ids == ids
        assert tokenizer.decode(ids) == expected.decode(ids)
        model = tiny_model("gpt2", vocab_size=360)
        assert result.outputs[0].token_ids == reference_greedy(model, ids, 12).token_ids

    ids = tokenizer.encode("<s>君達は[SEP]")
    assert ids == [1, *expected.encode("君達は"), expected.piece_to_id("[SEP]")]
    assert tokenizer.decode([*ids, 355], skip_special_tokens=True) == "君達は"
    assert tokenizer.decode(ids) == "<s> 君達は[SEP]"

    morning = expected.encode("morning")
    output = generate(llm, "Good", greedy(1, logits_processors=[forcing(morning)], logprobs=0))
    assert output.text == output.logprobs[0][morning[0]].decoded_token == " morning"
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat([{"role": "user", "content": "hi"}])


def test_a_chat_with_no_parameters_runs_to_the_end_of_its_turn(tiny_folder):
    llm, question = harsh_llm(tiny_folder), [{"role": "user", "content": "Hi"}]
    (expected,) = llm.chat(question, greedy(None))[0].outputs
    assert len(expected.token_ids) > 16
    assert llm.chat(question)[0].outputs[0].token_ids == expected.token_ids
    assert "".join(llm.stream(question)) == expected.text
