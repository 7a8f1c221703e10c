"""Turning speculation on and off, and seeing what it did: flags, metrics, traces and benchmarks."""

import json
from math import nan

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from minipaged import LLM
from minipaged.bench import real_text, speculation_cost
from minipaged.cli import app
from minipaged.cli import generate as generate_command
from minipaged.cli.speculation import NGRAM, open_description, read_flags, with_default_speculation
from minipaged.config import EngineConfig
from minipaged.speculation.costs import PassTime, StepEstimate
from minipaged.speculation.experts import expert_share
from minipaged.trace import record
from support.harness import generate, greedy, harsh_llm
from support.servers import gated_server, server_process
from support.speculating import scripted_llm, speculating_llm, with_free_rows
from support.tiny import tiny_model

REPEATING = {"prompt": "abab", "max_tokens": 30, "logit_bias": {66: 99, 67: 98}, "seed": 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "either method 'ngram' or a draft model"),
        ({"method": "draft_model"}, "either method"),
        ({"method": "ngram", "model": "small"}, "either method"),
        ({"method": "eagle", "model": "small"}, "'ngram' or 'draft_model', not 'eagle'"),
        (NGRAM | {"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        (NGRAM | {"num_speculative_tokens": 0}, "from 1 to 64"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 3}, "min must be .* from 1 to 3"),
        ("ngram", "must be a dict"),
        ({1: 2}, "must be a dict"),
    ],
)
def test_a_bad_config_is_refused_before_anything_loads(config, message):
    with pytest.raises(ValueError, match=message):
        LLM("no such model", speculative_config=config)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (NGRAM, (1, 4)),
        ({"model": "ngram", "prompt_lookup_max": 2}, (1, 2)),
        (NGRAM | {"prompt_lookup_min": 6}, (6, 6)),
        ({"model": "small"}, (4, 4)),
    ],
)
def test_the_sizes_that_are_looked_up(config, sizes):
    assert EngineConfig(speculative_config=config).speculation.lookup_sizes == sizes


def test_three_flags_make_one_config():
    both = {"draft_model": "small", "speculative_config": '{"num_speculative_tokens": 3}'}
    assert read_flags(both) == {
        "speculative_config": {"model": "small", "num_speculative_tokens": 3}
    }
    assert read_flags({"speculation": True, "seed": 1}) == {"speculative_config": NGRAM, "seed": 1}
    for flags, message in [
        ({"speculative_config": "{'method': 'ngram'}"}, "is not JSON"),
        ({"speculative_config": "[]"}, "a JSON object"),
        (both | {"speculation": False}, "cannot go with"),
        (both | {"speculative_config": '{"model": "other"}'}, "different models"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_flags(flags)


def test_it_is_a_default_only_where_logits_do_not_depend_on_the_batch(tiny_folder, tmp_path):
    def default(folder=tiny_folder, **options):
        options["device"] = "cpu"
        description = open_description(folder, options)
        return with_default_speculation(description, options).get("speculative_config")

    tiny_model("olmo2").save_pretrained(tmp_path)
    assert default() == default(quantization="int8") == NGRAM
    assert default(attention_backend="reference") is default(tensor_parallel_size=2) is None
    assert default(tmp_path) is default(model_impl="transformers") is None
    assert not hasattr(harsh_llm(tiny_folder).engine, "speculator")


@pytest.mark.parametrize(
    ("arguments", "proposers"),
    [
        (["chat"], 1),
        (["chat", "--no-speculation"], 0),
        (["chat", "--draft-model", "FOLDER"], 2),
        (["generate", "a"], 0),
        (["generate", "a", "--speculative-config", json.dumps(NGRAM)], 1),
    ],
)
def test_which_commands_speculate(tiny_folder, monkeypatch, arguments, proposers):
    loaded, load = [], generate_command.load
    monkeypatch.setattr(generate_command, "load", lambda *a: loaded.append(load(*a)) or loaded[0])
    arguments = [str(tiny_folder) if each == "FOLDER" else each for each in arguments]
    flags = ["-m", str(tiny_folder), "--device", "cpu", "--max-tokens", "3"]
    assert CliRunner().invoke(app, [*arguments, *flags], "hi\n").exit_code == 0
    speculator = getattr(loaded[0][0].engine, "speculator", None)
    assert (len(speculator.proposers) if speculator else 0) == proposers


def test_a_server_speculates_unasked_streams_the_same_and_counts_every_token(tiny_folder):
    params = {name: value for name, value in REPEATING.items() if name != "prompt"}
    expected = generate(harsh_llm(tiny_folder), "abab", greedy(**params, logprobs=0))
    with server_process(tiny_folder) as server:
        options = {"model": "tiny", "temperature": 0, "logprobs": 0, "stream": True}
        body = REPEATING | options | {"logit_bias": {"66": 99, "67": 98}}
        pieces = [event.choices[0] for event in server.client().completions.create(**body)]
        assert "".join(piece.text for piece in pieces) == expected.text
        assert [p for piece in pieces for p in piece.logprobs.token_logprobs] == [
            entry[token].logprob
            for entry, token in zip(expected.logprobs, expected.token_ids, strict=True)
        ]
        drafts, drafted, accepted = (
            server.metric(f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        steps = 1 + server.metric("inter_token_latency_seconds_count")
        assert server.metric("generation_tokens_total") == 30 == steps + accepted
        assert 0 < accepted <= drafted and 0 < drafts < steps


def test_a_request_that_fails_during_a_draft_harms_no_other(tiny_folder):
    body = REPEATING | {"temperature": 0, "n": 2}
    with gated_server(tiny_folder, speculative_config=NGRAM) as server:
        server.gate.set()
        runner = with_free_rows(server.llm.shared).engine.runner
        logits = runner.logits
        runner.logits = lambda hidden, rows: logits(hidden, rows) * (nan if len(rows) > 2 else 1)
        assert server.call("/v1/completions", body).status == 500
        runner.logits = logits
        assert server.call("/v1/completions", body).status == server.call("/health").status == 200


@pytest.fixture(scope="module")
def recording(tiny_folder):
    params = greedy(20, logit_bias=dict.fromkeys(range(66, 90), 50))
    answer = generate(harsh_llm(tiny_folder), "hello", params)
    llm = scripted_llm(tiny_folder, answer.token_ids, "random", most=5, block_size=4, num_blocks=8)
    with record(llm) as trace:
        assert generate(llm, "hello", params) == answer
    return trace, llm


def test_a_trace_tells_what_became_of_each_draft(recording):
    trace, llm = recording
    stats, rows = llm.engine.stats(), [row for frame in trace.frames for row in frame.rows]
    assert sum(len(row.draft) for row in rows) == stats.draft_tokens
    assert sum(row.accepted for row in rows) == stats.accepted_tokens
    for before, row, frame in zip(rows, rows[1:], trace.frames[1:], strict=False):
        assert row.computed == row.known - before.known == row.accepted + 1
        assert row.draft[: row.accepted] == trace.requests[0].tokens[before.known : row.known - 1]
        assert ("verifies a draft" in frame.sentence) == bool(row.draft)
        assert frame.sentence.count("give it back") == len(row.table) - -(-row.known // 4)
    text = " ".join(frame.sentence for frame in trace.frames)
    assert "and rejects" in text and "for the draft, and will give it back" in text


@pytest.mark.browser
def test_the_player_draws_accepted_and_rejected_tokens(recording, page):
    trace, _ = recording
    page.set_content(trace.to_html())
    assert "rolled back" in page.inner_text(".legend")
    for (row,) in (frame.rows for frame in trace.frames[:-1]):
        assert page.locator("#stage .accepted").all_text_contents() == row.draft[: row.accepted]
        assert page.locator("#stage .rejected").all_text_contents() == row.draft[row.accepted :]
        assert page.locator("#stage .arrow").count() == len(row.table)
        page.keyboard.press("ArrowRight")


def test_a_loop_is_told_from_an_answer_that_quotes():
    assert real_text.is_loop("".join(f'{" " * n}"item": {{\n"town": "Leeds",\n' for n in range(9)))
    assert not any(map(real_text.is_loop, [*real_text.EDITS, "Yes."]))


@pytest.mark.slow
def test_the_real_text_benchmark_at_toy_size(tiny_folder, tmp_path):
    path, flags = tmp_path / "results.json", ["--workload", "edits", "--requests", 2]
    with gated_server(tiny_folder) as server:
        server.gate.set()
        flags += ["--peer", f"served={server.url}", "--temperature", 0.7, "--json", path]
        run = CliRunner().invoke(app, list(map(str, ["bench", "-m", tiny_folder, *flags])))
        assert server.metric("spec_decode_num_draft_tokens_total") == 0
    result = json.loads(path.read_text())["workloads"]["edits"]
    assert list(result["tokens_per_second"]) == ["minipaged", "no speculation", "served"]
    assert result["same_answers"] == result["requests"] == 2 and "unchanged" in run.stdout


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_misleading_prompt_always_matches_and_is_never_right():
    llm = speculating_llm("distilbert/distilgpt2")
    ((prompt, params),) = speculation_cost.never_right(llm)
    before, guesses = llm.engine.stats(), []
    proposer = llm.engine.speculator.proposers[0]
    guess = proposer.guess
    proposer.guess = lambda drafts: guesses.extend(guess(drafts)) or guesses[-1:]
    generate(llm, prompt, params)
    after = llm.engine.stats()
    assert len(guesses) > 180 and guesses.count(None) < 30
    assert after.accepted_tokens == before.accepted_tokens
    assert 0 < after.draft_tokens - before.draft_tokens < 60


def test_with_experts_a_further_row_reads_more_weights():
    share = expert_share(
        AutoConfig.for_model("qwen3_moe", num_hidden_layers=48, head_dim=128)
    )  # Qwen3-30B-A3B
    assert share.chosen == 8 / 128 and share.of_weights == pytest.approx(29.0 / 30.2, abs=0.005)
    assert [round(share.weights_read(rows), 2) for rows in (1, 2, 1000)] == [1, 1.56, 9.94]
    assert expert_share(AutoConfig.for_model("qwen3")) is None

    dense, sparse = (PassTime(1.0, 0.01, experts=each) for each in (None, share))
    assert StepEstimate(dense, rows=1, tokens=1).gains_from_a_row(chance=0.4)
    assert not StepEstimate(sparse, rows=1, tokens=1).gains_from_a_row(chance=0.4)
    assert StepEstimate(sparse, rows=1, tokens=1).gains_from_a_row(chance=0.7)

    llm = harsh_llm(tiny_model("lfm2_moe"), speculative_config={"method": "ngram"})
    assert llm.engine.speculator.pass_time.experts.chosen == 3 / 7
