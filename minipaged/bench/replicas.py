"""Two single-thread replicas against one, both behind the router.

python -m minipaged.bench.replicas [MODEL]
"""

import statistics
from contextlib import ExitStack
from typing import Annotated

import typer

from minipaged.bench.processes import replica, router
from minipaged.bench.url import Server
from minipaged.bench.workloads import WORKLOADS
from minipaged.config import DEFAULT_MODEL
from minipaged.loading.pretrained import Pretrained


def main(
    model: Annotated[str, typer.Argument()] = DEFAULT_MODEL, repeats: int = 3, requests: int = 128
) -> None:
    vocab_size = Pretrained.open(model, None, False).config.vocab_size
    workload = WORKLOADS["mixed"]._replace(requests=requests)

    rates: dict[int, list[float]] = {1: [], 2: []}  # by the number of replicas
    with ExitStack() as stack:
        urls = [stack.enter_context(replica(model, OMP_NUM_THREADS="1")).url for _ in range(2)]
        for repeat in range(repeats):
            for count in rates:  # alternating
                with router(urls[:count]) as front:
                    jobs = workload.jobs(vocab_size, seed=0, variant=2 * repeat + count)
                    result = Server(front.url).load(jobs)
                if result.failed or result.refused or result.output_tokens != result.tokens_asked:
                    raise SystemExit(str(result))
                noun = "replica" if count == 1 else "replicas"
                print(f"{count} {noun}: {result}\n", flush=True)
                rates[count].append(result.tokens_per_second)
    one, two = statistics.median(rates[1]), statistics.median(rates[2])
    print(f"Medians: {one:.1f} and {two:.1f} tokens/s, {two / one:.2f}x.")


if __name__ == "__main__":
    typer.run(main)
