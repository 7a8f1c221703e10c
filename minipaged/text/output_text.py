"""The text of one answer as it grows, cut at the first stop string."""

from collections.abc import Callable, Iterable

from minipaged.text.detokenizer import Detokenizer


class OutputText:
    """`visible` only ever grows: an ending that may become a stop string is held back."""

    def __init__(
        self,
        detokenizer: Detokenizer | None,
        stops: Iterable[str] | None,
        include_stop: bool,
        may_end_as: Callable[[str], bool] | None = None,
    ) -> None:
        """A stop string is passed over if `may_end_as` refuses the text that it would leave."""
        self.visible = ""
        self._held = ""
        self._detokenizer = detokenizer
        self._stops = list(stops or ())
        self._include_stop = include_stop
        self._may_end_as = may_end_as

    def append(self, token_id: int, may_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        if self._detokenizer is None:
            return None
        text = self._held + self._detokenizer.append(token_id)
        if not self._stops:
            self.visible += text
            return None
        matches = [(text.find(stop), stop) for stop in self._stops if may_stop and stop in text]
        if matches:
            # The first to be completed wins, so the result does not depend on token boundaries.
            start, stop = min(matches, key=lambda match: (match[0] + len(match[1]), match[0]))
            final = self.visible + text[:start] + (stop if self._include_stop else "")
            if self._may_end_as is None or self._may_end_as(final):
                self.visible, self._held, self._detokenizer = final, "", None
                return stop
        safe = next(i for i in range(len(text) + 1) if i == len(text) or self._may_begin(text[i:]))
        self.visible += text[:safe]
        self._held = text[safe:]
        return None

    def flush(self) -> None:
        """No more tokens will come, so what was held back is ordinary text."""
        if self._detokenizer is not None:
            self.visible += self._held + self._detokenizer.flush()
            self._held, self._detokenizer = "", None

    def _may_begin(self, ending: str) -> bool:
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
