"""The text of one answer as it grows, cut at the first stop string."""

from collections.abc import Callable, Iterable, Mapping

from minipaged.text.detokenizer import Detokenizer


class OutputText:
    """`visible` only ever grows: an ending that may become a stop string is held back."""

    def __init__(
        self,
        detokenizer: Detokenizer | None,
        stops: Iterable[str] | None,
        include_stop: bool,
        hidden_tokens: Mapping[int, str] | None = None,
    ) -> None:
        """`hidden_tokens` are special tokens which the text leaves out, but stop strings contain.

        Each is matched as a marker: a surrogate, which decoded text never holds.
        """
        self.visible = ""
        self._held = ""
        self._detokenizer = detokenizer
        self._stops = {stop: stop for stop in stops or ()}  # what to look for -> the stop string
        hidden_tokens = hidden_tokens or {}
        self._markers = {i: chr(0xD800 + n % 2048) for n, i in enumerate(hidden_tokens)}
        for stop in stops or ():
            marked = stop
            for token_id, text in hidden_tokens.items():
                marked = marked.replace(text, self._markers[token_id])
            self._stops[marked] = stop
        self._include_stop = include_stop
        # A stop string is passed over if this refuses the text that it would leave.
        self.may_end_as: Callable[[str], bool] = lambda text: True

    def append(self, token_id: int, may_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        if self._detokenizer is None:
            return None
        text = self._held + self._detokenizer.append(token_id)
        if not self._stops:
            self.visible += text
            return None
        text += self._markers.get(token_id, "")
        matches = [(text.find(stop), stop) for stop in self._stops if may_stop and stop in text]
        if matches:
            # The first to be completed wins, so the result does not depend on token boundaries.
            start, found = min(matches, key=lambda match: (match[0] + len(match[1]), match[0]))
            stop = self._stops[found]
            final = (
                self.visible + self._unmarked(text[:start]) + (stop if self._include_stop else "")
            )
            if self.may_end_as(final):
                self.visible, self._held, self._detokenizer = final, "", None
                return stop
        safe = next(i for i in range(len(text) + 1) if i == len(text) or self._may_begin(text[i:]))
        self.visible += self._unmarked(text[:safe])
        self._held = text[safe:]
        return None

    def flush(self) -> None:
        """No more tokens will come, so what was held back is ordinary text."""
        if self._detokenizer is not None:
            self.visible += self._unmarked(self._held) + self._detokenizer.flush()
            self._held, self._detokenizer = "", None

    def _unmarked(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._markers else text

    def _may_begin(self, ending: str) -> bool:
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
