"""Requests for the lessons' stages, with Hugging Face's answers."""

from minipaged.learn import Decoder, Job
from minipaged.loading.source import Source
from minipaged.parity import load_reference, reference_greedy
from minipaged.text.tokenizer_files import load_tokenizer
from support.harness import references_for
from support.tiny import random_ids, tiny_model

LIMITS = [8, 10, 3]


def make_case(kind, **overrides):
    """Unequal lengths, and an end token that stops the first answer early."""
    if kind == "gpt2":
        name = "distilbert/distilgpt2"
        hf, tokenizer = load_reference(name), load_tokenizer(Source(name, None, False))
        texts = ["The history of the printing press begins", "君達は", "Cats are"]
        prompts = [tokenizer.encode(text) for text in texts]
    else:
        hf, tokenizer = tiny_model(kind, **overrides), None
        prompts = [random_ids(length, seed=length) for length in (11, 6, 2)]
    hf.generation_config.eos_token_id = references_for(hf, prompts, 8)[0].token_ids[5]
    expected = [reference_greedy(hf, *job).token_ids for job in zip(prompts, LIMITS, strict=True)]
    assert len(expected[0]) < LIMITS[0]
    return Decoder(hf, tokenizer), list(map(Job, prompts, LIMITS)), expected


def spy_on(case, monkeypatch):
    """The case, and the shape of what really entered each of its forward passes."""
    model, jobs, expected = case
    passes, forward = [], model.forward
    model.hf.register_forward_pre_hook(lambda _, inputs: passes.append(tuple(inputs[0].shape)))

    def spy(token_ids, *arguments, **options):
        passes.append((len(token_ids),))
        return forward(token_ids, *arguments, **options)

    monkeypatch.setattr(model, "forward", spy)
    return model, jobs, expected, passes


def staggered(jobs, arrivals=(0, 2, 3)):
    return [Job(j.prompt, j.max_new_tokens, tick) for j, tick in zip(jobs, arrivals, strict=True)]


def crowded(jobs):
    return max(len(job.prompt) + job.max_new_tokens for job in jobs) // 2 + 1


def recomputed(run):
    once = sum(len(j.prompt) + len(out) - 1 for j, out in zip(run.jobs, run.outputs, strict=True))
    return sum(sum(step.fed.values()) for step in run.steps) - once
