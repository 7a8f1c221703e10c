"""The systems under test. Each loads a model, and gives a function from jobs to output tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from minipaged.bench.workloads import Job
from minipaged.llm import LLM
from minipaged.parity import load_reference
from minipaged.sampling.params import SamplingParams

Generate = Callable[[list[Job]], list[list[int]]]

PADDED_BATCH = 16
PAGE_SIZE = 32


@contextmanager
def minipaged(model: str, options: dict[str, Any], jobs: list[Job]) -> Iterator[Generate]:
    def generate(jobs: list[Job]) -> list[list[int]]:
        llm.reset_prefix_cache()
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        params = [
            SamplingParams(temperature=0, max_tokens=job.output_length, ignore_eos=True)
            for job in jobs
        ]
        return [out.outputs[0].token_ids for out in llm.generate(prompts, params, use_tqdm=False)]

    with LLM(model, **options, skip_tokenizer_init=True) as llm:
        yield generate


@contextmanager
def hf(model: str, options: dict[str, Any], jobs: list[Job]) -> Iterator[Generate]:
    peer = _load_peer(model, options)
    yield lambda jobs: _generate_padded(peer, jobs, batch_size=1)


@contextmanager
def hf_padded(model: str, options: dict[str, Any], jobs: list[Job]) -> Iterator[Generate]:
    peer = _load_peer(model, options)
    yield lambda jobs: _generate_padded(peer, jobs, PADDED_BATCH)


@contextmanager
def hf_continuous(model: str, options: dict[str, Any], jobs: list[Job]) -> Iterator[Generate]:
    def generate(jobs: list[Job]) -> list[list[int]]:
        ids = [manager.add_request(job.prompt, max_new_tokens=job.output_length) for job in jobs]
        outputs: dict[str, list[int]] = {}
        while len(outputs) < len(ids) and manager.is_running():
            if (result := manager.get_result(timeout=1)) and (result.is_finished() or result.error):
                outputs[result.request_id] = result.generated_tokens
        return [outputs.get(request_id, []) for request_id in ids]

    peer = _load_peer(model, options)
    # Room for every request at once. Left alone, it would take most of the machine's memory.
    pages = sum((len(job.prompt) + job.output_length) // PAGE_SIZE + 2 for job in jobs)
    settings = ContinuousBatchingConfig(
        page_size=PAGE_SIZE, num_blocks=pages * 5 // 4 + 4, max_batch_tokens=256
    )
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with peer.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=settings
    ) as manager:
        yield generate


SYSTEMS = {
    "minipaged": minipaged,
    "hf": hf,
    "hf-padded": hf_padded,
    "hf-continuous": hf_continuous,
}


def _load_peer(model: str, options: dict[str, Any]) -> Any:
    peer = load_reference(model, revision=options.get("revision"))
    peer.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # no end token
    return peer


def _generate_padded(peer: Any, jobs: list[Job], batch_size: int) -> list[list[int]]:
    outputs = []
    for first in range(0, len(jobs), batch_size):
        batch = jobs[first : first + batch_size]
        width = max(len(job.prompt) for job in batch)
        input_ids = [[0] * (width - len(job.prompt)) + job.prompt for job in batch]
        mask = [[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in batch]
        rows = peer.generate(
            torch.tensor(input_ids, device=peer.device),
            attention_mask=torch.tensor(mask, device=peer.device),
            max_new_tokens=max(job.output_length for job in batch),
        )
        for job, row in zip(batch, rows[:, width:].tolist(), strict=True):
            outputs.append(row[: job.output_length])
    return outputs
