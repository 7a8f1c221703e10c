"""Telling the user which code runs a checkpoint, and how its files were understood."""

import logging

from minipaged.loading.generation_config import SAMPLING
from minipaged.loading.pretrained import Pretrained

logger = logging.getLogger("minipaged")


def log_what_runs(pretrained: Pretrained) -> None:
    code = "our own definition" if pretrained.definition else "Transformers' code and our attention"
    logger.info(f"Running {pretrained.config.model_type} on {code}.")
    if pretrained.is_multimodal:
        logger.info(f"It is the text model of a {pretrained.whole_config.model_type} checkpoint.")
    if pretrained.holds_its_adapter:
        logger.info("These weights already hold the adapter that is beside them.")
    if adapter := pretrained.adapter:
        logger.info(f"Merging the adapter {adapter.source.name!r} into {pretrained.origin.name!r}.")
    config = pretrained.generation_config
    given = [name for name, off in SAMPLING.items() if getattr(config, name) not in (None, off)]
    if given and not config.do_sample:
        logger.info(
            f"The generation config sets {', '.join(given)} but not do_sample, so the default is "
            "greedy, as in Transformers."
        )
