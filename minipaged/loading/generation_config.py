"""A checkpoint's generation config: reading it, and refusing what in it we would not follow."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.loading.source import Source

FILENAME = "generation_config.json"

# These are honoured: see api/defaults.py.
SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # and their defaults
PROCESSED = (  # by Transformers' own logits processors, in its order
    "sequence_bias",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "forced_bos_token_id",
    "suppress_tokens",
)
CHANGE_LOGITS = ("repetition_penalty", "min_new_tokens", *PROCESSED)
HONOURED = {*SAMPLING, *CHANGE_LOGITS, "do_sample", "max_new_tokens", "stop_strings"}
# These change no token. They say how Transformers computes, what it returns, or where it cuts an
# answer off, or they only tune a setting that is refused.
HARMLESS = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|max_length|max_time|num_return_sequences"
    r"|output_\w+|return_dict_in_generate|\w*cache\w*|\w*compile\w*|low_memory|prefill_chunk_size"
    r"|continuous_batching_config|\w*assistant\w*|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|target_lookbehind|speculation_type|use_mtp|renormalize_logits|remove_invalid_values"
    r"|early_stopping|length_penalty|num_beam_groups|diversity_penalty|transformers_version|_\w+"
)
# Any other setting of Transformers' is refused, unless it is turned off.
OFF_AT_ONE = ("num_beams", "typical_p", "top_h", "guidance_scale", "encoder_repetition_penalty")
NEED_SAMPLING = ("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff")


def read_generation_config(source: Source, model_settings: dict[str, Any] | None = None) -> Any:
    """Older models keep it in `model_settings`, their config.json. None if there is neither."""
    from transformers import GenerationConfig

    has_file = source.file(FILENAME)
    if not has_file and model_settings is None:
        return None
    settings = source.json(FILENAME) if has_file else dict(model_settings or {})
    # Transformers would check these at once. We do so later, since the user may override them.
    names = [name for name in setting_names() if not name.startswith(("_", "bos_"))]
    unchecked = {name: settings.pop(name) for name in names if settings.get(name) is not None}
    with explain_failure(f"Cannot read the generation config of {source.name!r}"):
        read = GenerationConfig.from_dict if has_file else GenerationConfig.from_model_config
        return with_settings(read(settings), unchecked)


def setting_names() -> list[str]:
    """Those that Transformers acts on. It ignores any other key of the file, and so do we."""
    from transformers import GenerationConfig

    return list(vars(GenerationConfig()))


def with_settings(generation_config: Any, settings: Mapping[str, Any]) -> Any:
    changed, known = copy.copy(generation_config), setting_names()
    for name, value in settings.items():
        if name not in known:
            raise ValueError(f"A generation config has no setting {name!r}.")
        setattr(changed, name, value)
    return changed


def read_end_token_ids(generation_config: Any, vocab_size: int) -> frozenset[int]:
    ids = generation_config.eos_token_id
    if not isinstance(ids, list | tuple):
        ids = [] if ids is None else [ids]
    ids = [int(each) if isinstance(each, float) and each.is_integer() else each for each in ids]
    checked = [checks.integer("The generation config's eos_token_id", each) for each in ids]
    return frozenset(each for each in checked if 0 <= each < vocab_size)


def is_on(generation_config: Any, name: str) -> bool:
    value = getattr(generation_config, name, None)
    if name.endswith("_token_id"):  # here 0 is a token
        return value is not None
    if name in NEED_SAMPLING and not generation_config.do_sample:
        return False
    if name == "penalty_alpha" and generation_config.do_sample:  # it tunes contrastive search
        return False
    return bool(value) and not (value == 1 and name in (*OFF_AT_ONE, "repetition_penalty"))


def refuse_unsupported(generation_config: Any) -> None:
    on = [name for name in setting_names() if is_on(generation_config, name)]
    refused = [name for name in on if name not in HONOURED and not HARMLESS.fullmatch(name)]
    if "sequence_bias" in on and "repetition_penalty" in on:  # ours would apply in the other order
        refused.append("sequence_bias")
    if refused:
        raise ValueError(
            f"The model's generation config sets {', '.join(refused)}, which would change its "
            f"answers and is not supported. {how_to_turn_off(refused)}"
        )


def how_to_turn_off(names: list[str]) -> str:
    off = dict.fromkeys(names)
    return (
        f"To run without, pass override_generation_config={off} "
        f"(--override-generation-config '{json.dumps(off)}')."
    )
