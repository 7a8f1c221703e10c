"""Running the engine harshly: a pool full of NaN, a cap on steps, and every logit recorded."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from minipaged import LLM, SamplingParams
from minipaged.distance import LogitsRecorder
from minipaged.parity import reference_greedy
from support.kernel_checks import fill_with_nan

ROOT = Path(__file__).parents[2]
MAX_STEPS = 3000
CHEAPER_FORMATS = [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"kv_cache_dtype": "bfloat16"}]
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def harsh_llm(model, **options):
    options.setdefault("num_blocks", 64)
    if options.get("preemption_mode") == "swap":
        options.setdefault("swap_space", 0.02)
    if "tokenizer" not in options and not isinstance(model, str | Path):
        options["skip_tokenizer_init"] = True
    llm = LLM(model, **{"device": "cpu"} | options)
    for array in llm.engine.runner.mover.pools + llm.engine.runner.mover.hosts:
        fill_with_nan(array)

    schedule = llm.engine._schedule
    llm.steps = []  # for each step, the (start, end) of its chunks

    def recorded_schedule():
        chunks = schedule()
        llm.steps.append([(chunk.start, chunk.end) for chunk in chunks])
        assert len(llm.steps) < MAX_STEPS, "the engine is making no progress"
        return chunks

    llm.engine._schedule = recorded_schedule
    return llm


def crowded_pool(prompts, common, new_tokens, block_size):
    """Blocks for all the prompts, which share `common` tokens, but for only one of the answers."""
    shared = common // block_size
    together = shared + sum(-(-len(prompt) // block_size) - shared for prompt in prompts)
    return max(together, -(-(max(map(len, prompts)) + new_tokens) // block_size))


def under_pressure(start, run, event="preemptions"):
    """For any layout: `run` on ever smaller pools from `start(num_blocks=)`, until `event`."""
    llm = start(num_blocks=400)
    run(llm)
    groups = len(llm.engine.runner.layout.windows)
    num_blocks = llm.engine.stats().peak_used_blocks // groups + 1
    while not getattr(llm.engine.stats(), event):
        num_blocks -= max(1, num_blocks // 16)
        llm = start(num_blocks=num_blocks)
        run(llm)  # this fails once a request no longer fits
    return llm


def as_prompt(token_ids):
    return {"prompt_token_ids": token_ids}


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def generate(llm, prompt, params):
    """The one answer to one prompt, given as text or ids."""
    prompt = prompt if isinstance(prompt, str) else as_prompt(prompt)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def drain(engine):
    """Step until idle. Returns each request's last output."""
    results = {}
    while engine.has_unfinished_requests():
        results |= {output.request_id: output for output in engine.step()}
    return results


def forcing(token_ids):
    """A logits processor that makes the model say these tokens."""
    remaining = iter(token_ids)

    def force(input_ids, scores):
        forced = torch.full_like(scores, -torch.inf)
        forced[0, next(remaining)] = 0
        return forced

    return force


def greedy_with_logits(llm, prompts, max_tokens, **options):
    """For each prompt: its RequestOutput, and the logits [tokens, vocabulary] behind it."""
    recorders = [LogitsRecorder() for _ in prompts]
    params = [greedy(max_tokens, logits_processors=[each], **options) for each in recorders]
    results = llm.generate([as_prompt(prompt) for prompt in prompts], params, use_tqdm=False)
    assert llm.engine.stats().used_blocks == 0
    return [(result, torch.stack(rows)) for result, rows in zip(results, recorders, strict=True)]


def assert_matches(llm, prompts, references, max_tokens):
    runs = greedy_with_logits(llm, prompts, max_tokens)
    for (result, logits), reference in zip(runs, references, strict=True):
        assert result.outputs[0].token_ids == reference.token_ids
        torch.testing.assert_close(logits, reference.logits.cpu(), atol=1e-3, rtol=0)
    return [result for result, _ in runs]


def references_for(model, prompts, max_tokens):
    references = [reference_greedy(model, prompt, max_tokens) for prompt in prompts]
    variety = {token for reference in references for token in reference.token_ids}
    assert len(variety) >= max_tokens // 2, "a model that repeats itself proves little"
    return references


def assert_matches_hf(llm, model, prompts, max_tokens):
    return assert_matches(llm, prompts, references_for(model, prompts, max_tokens), max_tokens)


def python_environment():
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "kernels", "tests"))
    return os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}


def run_python(*arguments, stdin="", **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin,
        env=python_environment() | environment,
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        timeout=900,
    )
