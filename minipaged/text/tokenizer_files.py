"""Which tokenizer a model gets, and loading it."""

import os

from minipaged.checks import explain_failure
from minipaged.loading.gguf.model import GgufModel
from minipaged.loading.gguf.names import locate, split_tag
from minipaged.loading.gguf.parts import Parts
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from minipaged.text.tokenizer import Tokenizer

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.model",
    "tekken.json",
)
# Offline, Transformers would build another tokenizer without these, and say nothing.
OTHER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)


def own_tokenizer(
    pretrained: Pretrained, revision: str | None, trust_remote_code: bool
) -> Tokenizer:
    """The options are for a model that is already loaded, whose files are found by its name."""
    origin, adapter = pretrained.origin, pretrained.adapter
    if adapter:
        return _adapters_tokenizer(adapter.source, origin)
    if isinstance(origin, Source):
        return load_tokenizer(origin)
    if isinstance(origin, GgufModel):
        return load_tokenizer(origin.parts)
    if not origin.name_or_path:
        raise ValueError("This model has no name: pass tokenizer=... or skip_tokenizer_init=True.")
    return load_tokenizer(Source(origin.name_or_path, revision, trust_remote_code))


def find_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool) -> Source | Parts:
    """What `tokenizer=` names. In a folder, a tokenizer's own files come before any GGUF file."""
    path, tag = split_tag(os.path.expanduser(name))
    if not (tag or os.path.isfile(path) or path.lower().endswith(".gguf")):
        source = Source(name, None, trust_remote_code)
        if any(map(source.has, VOCABULARY_FILES)) or not source.gguf_files():
            return source
    source, gguf_files = locate(name, None, trust_remote_code)
    return Parts(source, gguf_files) if gguf_files else source


def _adapters_tokenizer(own: Source, base: Source) -> Tokenizer:
    """Whatever the adapter was saved with comes first. The base has the rest."""
    if any(map(own.file, VOCABULARY_FILES)):
        tokenizer = load_tokenizer(own)
        if not tokenizer.chat_template and any(map(base.file, VOCABULARY_FILES)):
            tokenizer.chat_template = load_tokenizer(base).chat_template
        return tokenizer
    if own is not base and own.file("tokenizer_config.json"):
        raise ValueError(
            f"{own.name!r} has a tokenizer_config.json, but no vocabulary. Save the whole "
            "tokenizer there, or name one with tokenizer=... (--tokenizer)."
        )
    tokenizer = load_tokenizer(base)
    if template := own.file("chat_template.jinja"):
        tokenizer.chat_template = template.read_text("utf-8-sig")
    return tokenizer


def load_tokenizer(source: Source | Parts) -> Tokenizer:
    return _from_gguf(source) if isinstance(source, Parts) else _from_own_files(source)


def _from_gguf(parts: Parts) -> Tokenizer:
    from minipaged.text.gguf_tokenizer import build_tokenizer

    return build_tokenizer(parts.metadata)


def _from_own_files(source: Source) -> Tokenizer:
    from transformers import AutoTokenizer

    from minipaged.text.sentencepiece import SentencePieceTokenizer, find_bare_model

    has_vocabulary = any(map(source.file, VOCABULARY_FILES))
    for filename in OTHER_FILES:
        source.file(filename)  # raises if the model has it, and it cannot be had
    advice = (
        " Save the tokenizer there, or name the model that it comes from with tokenizer=... "
        "(--tokenizer)."
    )
    no_files = ValueError(
        f"{source.name!r} has no tokenizer files."
        + (source.what_it_may_be() if source.is_offline else advice)
    )
    try:
        with explain_failure(f"Cannot load the tokenizer of {source.name!r}"):
            if model_file := find_bare_model(source):
                return SentencePieceTokenizer.from_pretrained(
                    source.name, vocab_file=str(model_file), **source.options
                )
            # Mistral's own tokenizer class takes neither our options nor a chat template.
            options = source.options | {"mistral_format": False}
            tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
    except ValueError as error:
        if has_vocabulary or "trust_remote_code" in str(error.__cause__):
            raise
        raise no_files from error
    # For some families, Transformers builds an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise no_files
    tokenizer.encode("a")  # the first call may reset its padding, which two threads must not do
    return tokenizer
