"""The scoreboard that ends a lesson."""

import pytest

from minipaged import learn
from minipaged.learn import Job
from minipaged.learn.lab.scoreboard import Scoreboard, padded_generate
from support.lesson_cases import make_case, staggered

lesson = learn.Course().lesson


@pytest.fixture(scope="module")
def case():
    return make_case("llama")


def test_transformers_row_counts_the_whole_rectangle(case):
    model, jobs, expected = case
    run = padded_generate(model, jobs)
    assert run.outputs == expected and len(run.steps) == max(map(len, expected))
    width = 11 + len(run.steps) - 1
    assert sum(sum(step.fed.values()) for step in run.steps) == run.steps[-1].allocated == 3 * width


def test_transformers_row_counts_what_its_cache_holds_with_a_window():
    (model, jobs, _), held = make_case("mistral"), []

    def note_its_slots(_, inputs, output):
        keys = (output.get("cache") or output["past_key_values"]).layers[0].keys
        held.append(keys.untyped_storage().nbytes() // keys[0, :, 0].nbytes)

    model.hf.register_forward_hook(note_its_slots)
    assert [step.allocated for step in padded_generate(model, jobs).steps] == held
    assert held[:3] == [3 * 11, 3 * 8, 3 * 8]


def test_a_shared_block_counts_once(case):
    model, jobs, _ = case
    twins = [Job([*jobs[0].prompt[:8], token], 3) for token in (5, 6)]
    engines = [lesson(5).new_engine(model, lesson(5).schedule, 8, 16, 4) for _ in range(2)]
    engines[1].memory = lesson(6).CachingMemory(engines[1].cache)
    runs = {str(n): lesson(5).serve(engine, twins) for n, engine in enumerate(engines)}
    _, plain, sharing = Scoreboard.beside_transformers("Twins", runs).scores
    assert (plain.same, sharing.same) == ("2 of 2", "2 of 2")
    assert plain.tokens_computed - sharing.tokens_computed == 8
    assert sharing.peak_kv_mb == pytest.approx(4 * 4 * model.kv_bytes_per_token / 1e6)


def test_wrong_tokens_raise_unless_they_are_expected(case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, jobs, _ = case
    runs, course = {"Mine": lesson(5).generate(model, jobs)}, learn.Course()
    runs["Mine"].outputs[1][0] += 1
    with pytest.raises(AssertionError, match="not Hugging Face's tokens"):
        course.scoreboard("Wrong", runs)
    course.scoreboard("Rounded", runs, must_match=False)
    course.scoreboard("Sampled", runs, compared=[0, 2])
    verdicts = [line[-6:] for line in capsys.readouterr().out.splitlines() if line[:4] == "Mine"]
    assert verdicts == ["2 of 3", "2 of 3", "2 of 2"]
    assert (tmp_path / "figures" / "scoreboard_sampled.png").stat().st_size


def test_runs_that_transformers_cannot_be_compared_with(case):
    model, jobs, _ = case
    with pytest.raises(ValueError, match="all sent at once"):
        Scoreboard.beside_transformers("Late", {"Mine": lesson(5).generate(model, staggered(jobs))})
