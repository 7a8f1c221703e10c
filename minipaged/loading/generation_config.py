"""A checkpoint's generation config: reading it, and finding what in it we would not follow."""

from typing import Any

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.loading.source import Source

FILENAME = "generation_config.json"
SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # and their defaults
# Settings that can change an answer and that we lack, with the value that turns each off.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["encoder_repetition_penalty", "top_h"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "max_time", "stop_strings"]),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "sequence_bias"]),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["force_words_ids", "constraints", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers"]),
    **dict.fromkeys(["token_healing", "watermarking_config"]),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"]),  # which Transformers lacks too
    "max_length": 20,
}
FORCED_TOKENS = ("forced_bos_token_id", "forced_eos_token_id")  # here 0 is a token


def read_generation_config(source: Source, model_settings: dict[str, Any] | None = None) -> Any:
    """Older models keep it in `model_settings`, their config.json. None if there is neither."""
    from transformers import GenerationConfig

    has_file = source.file(FILENAME)
    if not has_file and model_settings is None:
        return None
    settings = source.json(FILENAME) if has_file else dict(model_settings or {})
    # Transformers would refuse some combinations of these. We only name them in a warning.
    unsupported = {name: settings.pop(name) for name in UNSUPPORTED if name in settings}
    with explain_failure(f"Cannot read the generation config of {source.name!r}"):
        read = GenerationConfig.from_dict if has_file else GenerationConfig.from_model_config
        generation_config = read(settings)
    for name, value in unsupported.items():
        setattr(generation_config, name, value)
    return generation_config


def read_end_token_ids(generation_config: Any, vocab_size: int) -> frozenset[int]:
    ids = generation_config.eos_token_id
    if not isinstance(ids, list | tuple):
        ids = [] if ids is None else [ids]
    ids = [int(each) if isinstance(each, float) and each.is_integer() else each for each in ids]
    checked = [checks.integer("The generation config's eos_token_id", each) for each in ids]
    return frozenset(each for each in checked if 0 <= each < vocab_size)


def ignored_settings(generation_config: Any, context: int) -> dict[str, Any]:
    given = {name: value for name, value in vars(generation_config).items() if value is not None}
    length = given.get("max_length")
    if "max_new_tokens" in given or (isinstance(length, int) and length >= context):
        given.pop("max_length", None)
    off = UNSUPPORTED if given.get("do_sample") else UNSUPPORTED | SAMPLING
    return {
        name: value
        for name, value in given.items()
        if name in FORCED_TOKENS or (name in off and value and value != off[name])
    }
