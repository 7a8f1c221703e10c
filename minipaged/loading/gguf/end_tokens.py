"""The tokens that end a generation, from a GGUF file's metadata.

A file has no generation config, and seldom names more than one end token. So, like llama.cpp, we
know the usual ones by their spelling. Unlike it, we write on past the separators of code models,
such as `<|file_sep|>`, as we do with the same model in any other format.
"""

from collections.abc import Mapping
from typing import Any

from minipaged.loading.gguf.vocabulary import CONTROL, PREFIX, Vocabulary

ENDS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 writes it after its calls, and waits for the results
}
# In some vocabularies these are ordinary text: to Qwen and Gemma, `</s>` is a tag of HTML.
ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]"}


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The file's own end token comes first. This works for a tokenizer that we cannot build too."""
    if PREFIX + "tokens" not in metadata:
        return []
    vocabulary = Vocabulary(metadata)
    spelled = {
        text: i
        for i, text in enumerate(vocabulary.tokens)
        if text in ENDS or (text in ENDS_IF_CONTROL and vocabulary.types[i] == CONTROL)
    }
    if spelled.keys() & {"<|return|>", "<|flush|>"}:
        spelled.pop("<|end|>", None)  # beside these it ends a thought, and the answer follows
    ids = [*map(vocabulary.id_of, ("eos", "eot", "eom")), *spelled.values()]
    return [each for each in dict.fromkeys(ids) if each is not None]
