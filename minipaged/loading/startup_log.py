"""Telling the user which code runs a checkpoint, and what of the checkpoint is not used."""

import logging
import reprlib

from minipaged.loading.generation_config import SAMPLING, ignored_settings
from minipaged.loading.pretrained import Pretrained
from minipaged.models.rope import context_limit

logger = logging.getLogger("minipaged")


def log_what_runs(pretrained: Pretrained) -> None:
    code = "our own definition" if pretrained.definition else "Transformers' code and our attention"
    logger.info(f"Running {pretrained.config.model_type} on {code}.")
    if pretrained.is_multimodal:
        logger.info(f"It is the text model of a {pretrained.whole_config.model_type} checkpoint.")
    if pretrained.warning:
        logger.warning(pretrained.warning)
    if adapter := pretrained.adapter:
        logger.info(f"Merging the adapter {adapter.source.name!r} into {pretrained.origin.name!r}.")
        adapter.warn_of_unknown_options()
    context, _ = context_limit(pretrained.config)
    if ignored := ignored_settings(pretrained.generation_config, context):
        named = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in ignored.items())
        why = " It does not set do_sample." if ignored.keys() & SAMPLING else ""
        logger.warning(f"These settings of the generation config are not applied: {named}.{why}")
