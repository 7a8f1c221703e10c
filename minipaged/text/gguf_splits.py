"""How each family of byte-level BPE splits a text into words, before it merges within them.

A GGUF file holds only the family's name, in `tokenizer.ggml.pre`. With another family's patterns, a
text would still get valid tokens, but not those that the model was trained on.
"""

from typing import NamedTuple


class Family(NamedTuple):
    patterns: tuple[str, ...]  # each one splits the words that those before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, without merging
    add_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes the space or the sign before it
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in llama.cpp, only ASCII's letters have a case. Any other counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
GPT4O = rf"{_CASED_WORD}(?:{_SUFFIX})?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
SEED_CODER = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}|{_SPACES}"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_LEFT_OUT = (  # of the letters that have a case
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df2a"
)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")
DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)

_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo trillion": Family((GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Family((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Family((LLAMA3,), True, True),
    "smaug-bpe dbrx": Family((LLAMA3,)),
    "minicpm5": Family((r"\p{N}{1,3}", LLAMA3), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez stablelm2": Family((QWEN2,)),
    "qwen35": Family((QWEN35,)),
    "tekken pixtral": Family((TEKKEN,), True, True),
    "gpt-4o llama4 kanana2": Family((GPT4O,)),
    "seed-coder": Family((SEED_CODER,)),
    "deepseek-coder": Family(DEEPSEEK_CODER),
    "deepseek-llm": Family(DEEPSEEK_LLM),
}
FAMILIES = {name: family for names, family in _NAMES.items() for name in names.split()}
