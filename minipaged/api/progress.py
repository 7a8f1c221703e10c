"""Waiting for a call's requests, with a progress bar."""

from collections.abc import Sequence
from contextlib import closing

from tqdm.auto import tqdm

from minipaged.api.shared_engine import SharedEngine
from minipaged.api.subscription import Subscription
from minipaged.engine.interrupts import defer_interrupts
from minipaged.engine.request import BaseRequest


@defer_interrupts()  # `follow` raises a Ctrl-C between steps, and so never inside tqdm's lock
def run_to_completion(shared: SharedEngine, requests: Sequence[BaseRequest], show: bool) -> None:
    bar = tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not show)
    num_tokens = 0  # of the requests that have finished
    try:
        with bar, closing(shared.follow(Subscription(requests, final_only=True))) as results:
            for result in results:
                num_tokens += sum(len(output.token_ids) for output in result.outputs)
                if num_tokens:  # a beam search reports none
                    rate = num_tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
                bar.update()
    except Exception as error:
        # A generator turns a logits processor's StopIteration into the cause of a RuntimeError.
        for index, request in enumerate(requests):
            if request.error and request.error in (error, error.__cause__):
                request.error.add_note(f"Raised for prompts[{index}].")
                raise request.error from request.error.__cause__
        raise
