"""With experts, each further row of a pass reads more weights, so a draft token costs more."""

from typing import Any, NamedTuple

from minipaged.models.base import experts_per_token
from minipaged.models.bridge.support import empty_model


class ExpertShare(NamedTuple):
    chosen: float  # the share of a layer's experts that one token uses
    of_weights: float  # the experts' share of all that a pass could read

    def weights_read(self, rows: int) -> float:
        """As a multiple of what one row reads, if rows choose at random."""

        def share(rows: int) -> float:
            return 1 - self.of_weights * (1 - self.chosen) ** rows

        return share(rows) / share(1)


def expert_share(config: Any) -> ExpertShare | None:
    if not (top_k := experts_per_token(config)):
        return None
    model = empty_model(config)
    weights = dict(model.named_parameters())
    stacks = [each for name, each in weights.items() if ".experts." in name and each.dim() == 3]
    if not stacks:
        return None
    # An embedding is only looked up, but the head is read whole.
    read = sum(each.numel() for name, each in weights.items() if ".layers." in name)
    read += config.vocab_size * config.hidden_size
    return ExpertShare(top_k / len(stacks[0]), min(1, sum(each.numel() for each in stacks) / read))
