"""`my_engine`, made of the reference answers: its features together, and its commands."""

import itertools
import json
import random
import re
import runpy
import shutil
import sys
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.benchmarks import measure_in_this_process, shorten_the_ceilings
from support.commands import invoke
from support.reference_engine import importing, write_reference_engine
from support.tiny import VOCAB_SIZE, byte_tokenizer, tiny_model

FEATURES = "prefixes", "swap", "compiled", "int8", "speculation", "sampling", "masks", "forks"
_rng = random.Random(0)
COMBINATIONS = [
    (),
    FEATURES,
    *(tuple(f for f in FEATURES if _rng.random() < 0.6) for _ in range(14)),
]
NEW_TOKENS, END_TOKEN = 20, 3
SAMPLING = {"temperature": 0.7, "top_k": 4, "top_p": 0.95}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return write_reference_engine(tmp_path_factory.mktemp("course"))


@pytest.fixture(scope="module")
def module(package):
    with importing(package) as module:
        yield module


@pytest.fixture(scope="module")
def hf():
    """Int8 holds its matrices exactly, so quantising must not change a token either."""
    model = tiny_model("llama", hidden_size=96, tie_word_embeddings=False).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            largest = layer.weight.abs().amax(dim=1, keepdim=True)
            step = 2 ** (largest / 127).log2().round()
            layer.weight.copy_((layer.weight * 127 / largest).round() * step)
    model.generation_config.eos_token_id = END_TOKEN
    return model


def test_the_combinations_hold_every_pair_of_features():
    for pair in itertools.combinations(FEATURES, 2):
        assert sum(set(pair) <= set(each) for each in COMBINATIONS) >= 2


def mask_after(answer):
    """A few tokens that depend on the last one, so that a draft can break the mask."""
    allowed = [END_TOKEN] * (len(answer) > 14) + [10, 11, 12 + sum(answer[-1:]) % 2]
    return torch.zeros(VOCAB_SIZE, dtype=torch.bool).index_fill(0, torch.tensor(allowed), True)


def transformers_answer(hf, prompt, settings, random_number):
    """Its model and its warpers. Only the random numbers are ours."""

    def choose(token_ids, scores):
        if settings.mask_after:
            allowed = settings.mask_after(token_ids[0, len(prompt) :].tolist())
            scores = scores.masked_fill(~allowed, -torch.inf)
        if settings.temperature:
            scores = transformers.TemperatureLogitsWarper(settings.temperature)(None, scores)
            scores = transformers.TopKLogitsWarper(settings.top_k)(None, scores)
            scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
            ends = scores[0].double().softmax(0).cumsum(0)
            number = random_number(settings.seed, settings.index, token_ids.shape[1])
            scores = (ends > number).float()[None]  # argmax takes the first
        return scores

    ids, options = torch.tensor([prompt]), {"do_sample": False, "max_new_tokens": NEW_TOKENS}
    row = hf.generate(
        ids, attention_mask=torch.ones_like(ids), logits_processor=[choose], **options
    )
    return row[0, len(prompt) :].tolist()


def best_next(hf, token_ids):
    return [int(hf(torch.tensor([token_ids])).logits[0, -1].argmax())]


def count_what_acts(module, monkeypatch):
    acted = Counter()

    def watch(owner, name, effects):
        function = getattr(owner, name)

        def watched(*arguments):
            result = function(*arguments)
            acted.update(effect for effect, did in effects(result, *arguments).items() if did)
            return result

        monkeypatch.setattr(owner, name, watched)

    sharing, kernels = module("sharing"), module("cpu_kernels")
    watch(sharing, "look_up_prefix", lambda _, request, *__: {"hit": request.num_computed})
    watch(sharing.PrefixCache, "evict", lambda evicted, _: {"eviction": evicted})
    watch(module("swap"), "swap_out", lambda saved, *_: {"swap out": saved})
    watch(module("swap"), "swap_in", lambda is_back, *_: {"swap in": is_back})
    watch(kernels, "compiled_walk_all", lambda *_: {"compiled": True})
    watch(kernels, "compiled_matmul", lambda _, weights, __: {"int8": weights.dtype == "int8"})
    watch(
        module("speculation"),
        "verify",
        lambda new, _, __, draft, ___: {"accepted": new[1:], "rejected": len(new) <= len(draft)},
    )
    return acted


EFFECTS = {
    "prefixes": {"hit", "eviction"},
    "swap": {"swap out", "swap in"},
    "compiled": {"compiled"},
    "int8": {"int8"},
    "speculation": {"accepted", "rejected"},
    "sampling": {"sampled"},
    "masks": {"masked"},
    "forks": {"fork", "copy"},
}


@pytest.mark.parametrize("features", COMBINATIONS, ids=lambda each: "+".join(each) or "plain")
def test_features_together_in_a_small_pool_give_transformers_tokens(
    features, module, hf, monkeypatch
):
    rng, acted = random.Random(str(features)), count_what_acts(module, monkeypatch)
    assembly, sampling = module("assembly"), module("sampling")
    options = assembly.Options(
        num_blocks=20,
        block_size=4,
        budget=rng.choice([12, 24]),
        prefix_caching="prefixes" in features,
        swap_blocks=24 if "swap" in features else 0,
        plain="compiled" not in features,
        quantize="int8" if "int8" in features else None,
        speculate=3 if "speculation" in features else 0,
    )
    engine = assembly.build_engine(hf, options)

    if "speculation" in features:  # a random model seldom repeats itself, so help the lookup
        speculator, look_up = engine.proposer.__self__, engine.proposer.__self__.guess
        speculator.guess = lambda ids: best_next(hf, ids) + look_up(ids)

    def settings_for(number, index=0):
        sampled = SAMPLING if "sampling" in features and number % 2 else {}
        masked = {"mask_after": mask_after} if "masks" in features and number % 3 == 0 else {}
        return sampling.Settings(seed=number, index=index, **sampled, **masked)

    opening, greedy = rng.choices(range(4, VOCAB_SIZE), k=9), sampling.Settings()
    prompts = [opening + rng.choices(range(4, 9), k=rng.randint(1, 7)) for _ in range(10)]
    requests = [engine.add(prompt, NEW_TOKENS, settings_for(n)) for n, prompt in enumerate(prompts)]
    to_fork, leaver = requests[::2] if "forks" in features else [], engine.add(opening, 70)
    while engine.running or engine.waiting:
        tables = {request: request.block_table[:] for request in engine.running}
        engine.step()
        acted["preemption"] += len(engine.preempted)
        for request in set(tables) & set(engine.running):
            acted["copy"] += any(map(int.__ne__, tables[request], request.block_table))
        for parent in [r for r in to_fork if r.answer and r in engine.running]:
            to_fork.remove(parent)
            settings = settings_for(len(requests), index=1)
            requests.append(module("sharing").fork_request(engine, parent, settings))
            acted["fork"] += 1
        if leaver in engine.preempted or len(leaver.answer) > 30:
            engine.abort(leaver)

    for request in requests:
        prompt, settings = request.token_ids[: request.prompt_length], request.settings
        assert request.answer == transformers_answer(hf, prompt, settings, sampling.random_number)
        if bool(settings.temperature) != bool(settings.mask_after):
            differs = request.answer != transformers_answer(hf, prompt, greedy, None)
            acted["sampled" if settings.temperature else "masked"] += differs
    assert set(+acted) == {"preemption"}.union(*(EFFECTS[feature] for feature in features))

    memory = engine.memory
    if "swap" in features:
        assert memory.host.pool.num_free == options.swap_blocks
        memory = memory.memory
    cached = len(memory.block_of) if "prefixes" in features else 0
    assert memory.pool.num_free + cached == options.num_blocks


@pytest.mark.parametrize("plain", [True, False])
def test_a_window_with_the_other_features_gives_a_mistrals_tokens(plain, module, hf, monkeypatch):
    mistral = tiny_model("mistral", hidden_size=96, sliding_window=6, eos_token_id=END_TOKEN)
    mistral.load_state_dict(hf.state_dict())
    acted = count_what_acts(module, monkeypatch)
    assembly, sampling = module("assembly"), module("sampling")
    features = {"prefix_caching": True, "swap_blocks": 24, "speculate": 3, "window": 6}
    features |= {"plain": plain, "quantize": None if plain else "int8"}
    engine = assembly.build_engine(hf, assembly.Options(12, 4, budget=12, **features))
    engine.proposer.__self__.guess = lambda ids: [*best_next(mistral, ids), 5]
    prompts = [[*range(4, 13), *range(20, 20 + n)] for n in range(1, 6)]
    settings = [sampling.Settings(seed=n, **SAMPLING if n % 2 else {}) for n in range(5)]
    requests = [engine.add(p, NEW_TOKENS, s) for p, s in zip(prompts, settings, strict=True)]
    while engine.running or engine.waiting:
        engine.step()
        acted["release"] += any(map(engine.memory.has_released, engine.running))
    for prompt, request in zip(prompts, requests, strict=True):
        theirs = transformers_answer(mistral, prompt, request.settings, sampling.random_number)
        assert request.answer == theirs
    assert set(+acted) >= {"release", "hit", "eviction", "swap out", "accepted", "rejected"}


@pytest.fixture
def command(module, tmp_path, monkeypatch, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tiny_model("llama", eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path)

    def command(*arguments):
        words = [*arguments, "--model", tmp_path]
        monkeypatch.setattr(sys, "argv", ["my_engine", *map(str, words)])
        module("__main__").main()
        return capsys.readouterr().out

    return command


def test_samples_share_their_prompt(command):
    flags = ["A long prompt, with many tokens", "--temperature", 2, "--max-tokens", 5, "--json"]
    one, three = (json.loads(command(*flags, "--samples", count)) for count in (1, 3))
    assert (
        three["token_ids"][0] == one["token_ids"][0] and len(set(map(str, three["token_ids"]))) == 3
    )
    others = sum(map(len, three["token_ids"][1:]))
    assert three["tokens_computed"] == one["tokens_computed"] + others


def test_a_template_and_a_stop_string_reach_the_command_line(command):
    flags = ["Go: ", "--template", "[ab], [cd]", "--speculate", 2, "--prefix-caching"]
    assert command(*flags).startswith("Go: [ab], [cd]\n\n")
    assert command(*flags, "--stop", "], [").startswith("Go: [ab\n\n")


@pytest.fixture
def error_of(module, monkeypatch):
    def error_of(*words):
        monkeypatch.setattr(sys, "argv", ["my_engine", *map(str, words)])
        monkeypatch.delitem(sys.modules, "my_engine.__main__", raising=False)
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("my_engine", run_name="__main__")
        assert re.fullmatch("error: .*", str(stop.value.code))  # one line
        return stop.value.code

    return error_of


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["Hi", "--num-blocks", 1], "must fit in 16 tokens"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--top-p", 0], "top"),
        (["Hi", "--stop", ""], "cannot be empty"),
        (["Hi", "--rejection-sampling"], "needs --speculate"),
        (["\udcff"], "surrogates"),
        (["Hi", "--stop", "\udcff"], "surrogates"),
        ([], "required: prompts"),
        (["Hi", "--port", 1], "unrecognized arguments: --port"),
        (["Hi", "--max-tokens", "many"], "--max-tokens: 'many' is not from 1 to"),
        (["Hi", "--window", 4, "--num-blocks", 2], "must fit in 16 tokens"),
        (["Hi", "--block-size", 0], "--block-size"),
        (["serve", "--port", 65536], "--port"),
        (["serve", "--queue-length", -1], "--queue-length"),
        (["--plain", "serve"], "before the flags"),
        pytest.param(["Hi", "--num-blocks", 10**9], "GB", marks=pytest.mark.posix),
        pytest.param(["Hi", "--swap-blocks", 10**9], "GB", marks=pytest.mark.posix),
    ],
)
def test_a_bad_flag_gets_one_clear_line(error_of, tiny_folder, flags, problem):
    assert problem in error_of(*flags, "--model", tiny_folder, "--plain")


def test_a_bad_model_gets_one_clear_line(error_of, tmp_path):
    folder, file = tmp_path / "model", tmp_path / "model" / "model.safetensors"
    tiny_model("llama", vocab_size=40).save_pretrained(folder)
    flags = "Hi", "--plain", "--model", folder
    assert "Cannot load the model" in error_of(*flags)  # it has no tokenizer
    byte_tokenizer().save_pretrained(folder)
    assert "but not the model" in error_of(*flags)
    weights = load_file(shutil.copy(file, tmp_path))
    del weights["model.norm.weight"]
    save_file(weights, file)
    assert "lacks the weight model.norm.weight" in error_of(*flags)
    file.write_bytes(b"cut off")
    assert "Cannot load the model" in error_of(*flags)


def test_its_help_names_a_lesson_only_for_what_is_not_written_yet(module, monkeypatch):
    main = module("__main__")
    assert "lesson" not in main.make_parser("").format_help()
    monkeypatch.setattr(main, "has", lambda name: name != "swap")
    assert re.findall(r"lesson \d+", main.make_parser("").format_help()) == ["lesson 7"]


def test_its_benchmark_compares_the_tokens(command):
    table = command("bench", "--workload", "mixed", "--requests", 3, "--repeats", 2)
    assert re.search(r"\| mixed (\| [\d.]+ ){3}\| 6 of 6 \|", table)


def test_it_is_a_peer_in_minipageds_benchmark(package, module, tiny_folder, tmp_path, monkeypatch):
    measure_in_this_process(monkeypatch)
    shorten_the_ceilings(monkeypatch)
    flags = ["-m", tiny_folder, "--workload", "mixed", "--requests", 2, "--peer", "hf"]
    invoke("bench", *flags, "--my-engine", package, "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_bytes())["workloads"]["mixed"]
    assert (results[-1]["system"], results[-1]["equal_to_hf"]) == ("my-engine", 2)
    with pytest.raises(ValueError, match="that the course wrote"):
        invoke("bench", *flags, "--my-engine", tmp_path)
