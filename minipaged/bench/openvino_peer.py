"""OpenVINO GenAI as a peer. This runs in an environment of its own, and imports nothing of ours.

Each line in is a JSON list of (prompt ids, output length). Each line out is their tokens.
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai as genai


def main(folder: str, threads: str, settings: str = "{}") -> None:
    """`settings` is JSON: the scheduler's fields in lower case, and properties in capitals."""
    scheduler = genai.SchedulerConfig()
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    for name, value in ({"cache_size": 2} | json.loads(settings)).items():
        if name.isupper():
            properties[name] = value
        else:
            setattr(scheduler, name, value)
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        jobs = json.loads(line)
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in jobs]
        configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for _, n in jobs]
        results = pipeline.generate(prompts, configs)
        print(json.dumps([result.m_generation_ids[0] for result in results]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
