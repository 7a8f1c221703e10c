"""Two single-thread replicas against one, both behind the router.

python -m minipaged.bench.replicas [MODEL]
"""

import argparse
import statistics
from contextlib import ExitStack

from minipaged.bench.processes import replica, router
from minipaged.bench.url import Server
from minipaged.bench.workloads import WORKLOADS
from minipaged.config import DEFAULT_MODEL
from minipaged.loading.pretrained import Pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=128)
    given = parser.parse_args()
    vocab_size = Pretrained.open(given.model, None, False).config.vocab_size
    workload = WORKLOADS["mixed"]._replace(requests=given.requests)

    rates: dict[int, list[float]] = {1: [], 2: []}
    with ExitStack() as stack:
        urls = [stack.enter_context(replica(given.model, OMP_NUM_THREADS="1")).url for _ in rates]
        for repeat in range(given.repeats):
            for count, each in rates.items():  # alternating
                with router(urls[:count]) as front:
                    jobs = workload.jobs(vocab_size, seed=0, variant=2 * repeat + count)
                    result = Server(front.url).load(jobs)
                if result.failed or result.refused or result.output_tokens != result.tokens_asked:
                    raise SystemExit(str(result))
                print(f"{count} replica{'s' * (count > 1)}: {result}\n", flush=True)
                each.append(result.tokens_per_second)
    one, two = map(statistics.median, rates.values())
    print(f"Medians: {one:.1f} and {two:.1f} tokens/s, {two / one:.2f}x.")


if __name__ == "__main__":
    main()
