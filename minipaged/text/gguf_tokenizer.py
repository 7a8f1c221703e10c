"""A GGUF file's tokenizer and chat template, from its metadata. It gives llama.cpp's token ids.

All three kinds are BPE. They differ in how they spell a text, and where their merges come from.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from minipaged import checks
from minipaged.loading.gguf.end_tokens import end_token_ids
from minipaged.loading.gguf.vocabulary import (
    CONTROL,
    NORMAL,
    PREFIX,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
    advise_on_failure,
)
from minipaged.text.gguf_splits import FAMILIES
from minipaged.text.tokenizer import Tokenizer

SPACE = "▁"  # how SentencePiece writes one
TEMPLATE = "tokenizer.chat_template"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown"}
LONGEST_PIECE = 1024  # characters; SentencePiece allows 512


def build_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    from transformers import PreTrainedTokenizerFast

    # Transformers copies the back end that it is given, which is slow. So we fill it in afterwards.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Backend(models.BPE()))
    backend = tokenizer.backend_tokenizer
    with advise_on_failure():
        kind = metadata.get(PREFIX + "model")
        checks.one_of(PREFIX + "model", kind, KINDS)
        vocabulary = Vocabulary(metadata)
        add_bos = KINDS[str(kind)](backend, vocabulary)
        backend.add_tokens(_added_tokens(vocabulary, metadata, add_bos))
        backend.post_processor = _ends(vocabulary, add_bos, vocabulary.flag("add_eos_token", False))
        for name, role in ROLES.items():
            if (token_id := vocabulary.id_of(role)) is not None:
                setattr(tokenizer, name, backend.id_to_token(token_id))
        tokenizer.chat_template = _chat_template(metadata, tokenizer.bos_token if add_bos else None)
    tokenizer.encode("a")  # the first call may reset its padding, which two threads must not do
    return tokenizer


def _byte_level(backend: Backend, vocabulary: Vocabulary) -> bool:
    """GPT-2's kind. Like the next two, it fills in `backend`, and says if a text gets a BOS."""
    name = vocabulary.get("pre")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(f"{PREFIX}pre is {name!r}, so we do not know how it splits a text.")
    family, ids = FAMILIES[name], vocabulary.ids_by_text()
    merges = _listed_merges(vocabulary, ids)
    backend.model = models.BPE(ids, merges, ignore_merges=family.ignore_merges)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # A user-defined token is stored as plain text, so its "ü" must not be read as the byte 0xFC.
    typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
    respellings = [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), to_bytes.pre_tokenize_str(text)[0][0])
        for text, kind in typed
        if kind == USER_DEFINED and re.search("[\xa1-\u0143]", text)
    ]
    backend.decoder = decoders.Sequence([*respellings, decoders.ByteLevel()])
    return vocabulary.flag("add_bos_token", family.add_bos)


def _sentencepiece(backend: Backend, vocabulary: Vocabulary) -> bool:
    """Llama 2's kind."""
    ids, unknown = vocabulary.ids_by_text(), vocabulary.tokens[vocabulary.id_of("unknown") or 0]
    merges = _merges_by_score(vocabulary, ids)
    backend.model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    _spell_spaces(backend, vocabulary.flag("add_space_prefix", True))
    return vocabulary.flag("add_bos_token", True)


def _gemma4(backend: Backend, vocabulary: Vocabulary) -> bool:
    ids = vocabulary.ids_by_text()
    backend.model = models.BPE(ids, _listed_merges(vocabulary, ids), byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")  # no token spans lines
    _spell_spaces(backend, add_prefix=False)
    return True  # early files say otherwise, by mistake


KINDS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _spell_spaces(backend: Backend, add_prefix: bool) -> None:
    """Each stretch between added tokens is normalised by itself, so each gets the prefix."""
    writing: list[Any] = [normalizers.Replace(" ", SPACE)]
    reading: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix:
        writing.insert(0, normalizers.Prepend(SPACE))
        reading.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(writing), decoders.Sequence(reading)


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    scheme = "metaspace.prepend_scheme"  # any other would put a space before a text
    checks.one_of(PREFIX + scheme, vocabulary.get(scheme, "never"), ["never"])
    merges = []
    for merge in dict.fromkeys(vocabulary.list_of("merges", str)):  # a repeat has its first rank
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            checks.reject(f"Each of {PREFIX}merges", "two tokens that make a third", merge)
        merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any neighbours that make a token, starting with the best score."""
    scores, types = vocabulary.for_each_token("scores", float, int), vocabulary.types
    normal_scores = {score for score, kind in zip(scores, types, strict=True) if kind == NORMAL}
    if len(normal_scores) < 2 or any(map(math.isnan, scores)):
        # The converter gives every token one score if the model came without a tokenizer.model.
        raise ValueError(f"{PREFIX}scores does not say which tokens to merge first.")
    if max(map(len, ids)) > LONGEST_PIECE:  # trying each of its cuts could take hours
        raise ValueError(f"a token has more than {LONGEST_PIECE} characters.")
    # Among equals the leftmost pair wins, so a run of spaces grows from its left.
    ranked = sorted(
        (-scores[i], -cut, text[:cut], text[cut:])
        for text, i in ids.items()
        if types[i] in (NORMAL, USER_DEFINED)
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    return [(left, right) for _, _, left, right in ranked]


def _added_tokens(
    vocabulary: Vocabulary, metadata: Mapping[str, Any], add_bos: bool
) -> list[AddedToken]:
    """These are found in a text before it is split. Decoding may leave out the special ones."""
    # Whatever their type says. But a BOS that is never added may be a config's leftover, and text.
    controls = {vocabulary.id_of("bos") if add_bos else None, *end_token_ids(metadata)}
    # Phi-3's tokens swallow the spaces after them. Only the model's name says so.
    is_phi3 = re.search("phi-?3", str(metadata.get("general.name")).lower()) is not None
    added = []
    for i, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        is_special = kind in (CONTROL, UNKNOWN) or i in controls
        if text and (is_special or kind == USER_DEFINED):
            rstrip = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _ends(vocabulary: Vocabulary, add_bos: bool, add_eos: bool) -> Any:
    """What `add_special_tokens` puts around a text."""
    pieces, named = ["bos"] * add_bos + ["$A"] + ["eos"] * add_eos, []
    for role in [piece for piece in pieces if piece != "$A"]:
        if (token_id := vocabulary.id_of(role)) is None:
            raise ValueError(
                f"every text needs the token that {PREFIX}{role}_token_id should name."
            )
        named.append({"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]})
    return processors.TemplateProcessing(single=pieces, special_tokens=named)


def _chat_template(metadata: Mapping[str, Any], bos: str | None) -> str | dict[str, str] | None:
    """One template, or several by name. `bos` is the token that must start every prompt."""
    templates = {}
    for key, source in metadata.items():
        if key != TEMPLATE and not key.startswith(TEMPLATE + "."):
            continue
        if not isinstance(source, str):
            checks.reject(key, "a string", source)
        if "{" not in source:  # only the name of a format that is built into llama.cpp
            continue
        if bos and "bos_token" not in source and bos not in source:
            source = "{{ bos_token }}{# llama.cpp starts a chat with it too #}\n" + source
        templates[key.removeprefix(TEMPLATE)[1:] or "default"] = source
    return templates if templates.keys() - {"default"} else templates.get("default")
