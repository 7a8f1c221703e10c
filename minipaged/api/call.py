"""One call's requests, and what has come of them so far."""

from collections import OrderedDict
from collections.abc import Sequence

from minipaged.engine.request import BaseRequest
from minipaged.outputs import RequestOutput


class Call:
    """Whichever thread runs a step posts here, while the caller may be taking outputs."""

    def __init__(self, requests: Sequence[BaseRequest], final_only: bool = False) -> None:
        for request in requests:
            request.final_only = final_only
        self.requests = {request.request_id: request for request in requests}
        # Each output holds the earlier ones, so only a request's newest is kept. A caller that
        # reads slowly therefore delays nobody, and piles nothing up.
        self.outputs: OrderedDict[str, RequestOutput] = OrderedDict()
        self.num_finished = self.num_finished_tokens = 0
        self.error: Exception | None = None

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.num_finished == len(self.requests)

    def post(self, output: RequestOutput) -> None:
        if error := self.requests[output.request_id].error:
            self.fail(error)
        elif self.error is None:
            self.outputs[output.request_id] = output
            if output.finished:
                self.num_finished_tokens += sum(len(each.token_ids) for each in output.outputs)
                self.num_finished += 1

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error

    def raise_if_failed(self) -> None:
        if self.error is None:
            return
        errors = [request.error for request in self.requests.values()]
        if self.error in errors:  # else it was the whole step's
            self.error.add_note(f"Raised for prompts[{errors.index(self.error)}].")
        raise self.error
