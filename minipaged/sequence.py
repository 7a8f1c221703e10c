"""The unit of scheduling: a list of tokens, and how much of it has been computed."""

from collections.abc import Hashable
from dataclasses import dataclass, field


def blocks_for(num_tokens: int, block_size: int) -> int:
    """How many blocks hold so many tokens. The last one may be partly empty."""
    return (num_tokens + block_size - 1) // block_size


@dataclass(eq=False)
class Sequence:
    """A token is *known* once we have its id, and *computed* once its K/V is stored.

        token_ids     The  cat  sat  on   the  mat
        K/V stored     x    x    x    x    .    .       num_computed = 4

    A step computes some of the difference. When none is left, the last token's logits give a new
    token, which is known but not computed. So a new prompt is all difference, a decoding sequence
    has a difference of one, a prefix hit raises `num_computed`, and a preemption resets it.
    """

    token_ids: list[int]
    num_computed: int = 0

    # Logical block -> physical block. Token i lives in block_table[i // block_size].
    block_table: list[int] = field(default_factory=list)
    # The prefix cache's name for each prefix of whole, computed blocks.
    prefix_ids: list[int] = field(default_factory=list)
    # Empty, unless the model has windows or recurrent layers: see memory/hybrid.py.
    other_tables: list[list[int]] = field(default_factory=list)
    states: dict[int, list[int]] = field(default_factory=dict)

    # It has nothing to compute until other sequences catch up: a beam, before the next selection.
    is_held: bool = False
    # How many tokens the first admission found in the prefix cache.
    num_cached_tokens: int | None = None
    # Logits are normally wanted for the last token alone. Prompt logprobs want earlier ones too.
    wants_logits_from: int | None = None
    # How many sequences it will be once it has forked. Each takes one of a step's seats.
    seats: int = 1
    # Whose it is: one `generate`, one HTTP request or one `add_request`.
    call_id: Hashable = None
    # Only sequences with the same salt share cached blocks.
    cache_salt: str | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_pending(self) -> int:
        """Tokens that are known, but not yet computed."""
        return len(self.token_ids) - self.num_computed

    def first_wanted_logits(self) -> int:
        """Tokens from here on must go through the model, even if their K/V is cached."""
        return len(self.token_ids) - 1 if self.wants_logits_from is None else self.wants_logits_from


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step: compute `token_ids[start:end]`."""

    sequence: Sequence
    start: int
    end: int
    draft_ids: tuple[int, ...] = ()  # guesses that follow the known tokens; `end` counts them

    def __len__(self) -> int:
        return self.end - self.start

    def logits_positions(self) -> range:
        """The tokens whose logits are needed. In the middle of a prompt, there are usually none."""
        return range(max(self.start, self.sequence.first_wanted_logits()), self.end)

    def end_without_rejected(self) -> int:
        """After commit. Of a draft, only the tokens that were kept count as computed."""
        if not self.draft_ids:
            return self.end
        return min(self.end, len(self.sequence) - 1)  # the newest token has no K/V yet
