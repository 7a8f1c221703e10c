"""Tokenizers that ship as a bare SentencePiece model, as Japanese GPT-2 checkpoints do.

They name T5's tokenizer class. Transformers' conversion of it ignores `do_lower_case`, loses byte
fallback, gives unknown pieces the wrong id and appends `</s>`. So `sentencepiece` does the work
here, and the base class adds only special tokens and chat templates.
"""

from pathlib import Path
from typing import Any, ClassVar

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from minipaged.loading.source import Source


def find_bare_model(source: Source) -> Path | None:
    if source.file("tokenizer.json"):
        return None
    if model := source.file("spiece.model"):
        return model
    # Llama's tokenizer.model is SentencePiece too, but Transformers converts that one well.
    config = "tokenizer_config.json"
    if source.file(config) and "T5" in str(source.json(config).get("tokenizer_class")):
        return source.file("tokenizer.model") or source.file("sentencepiece.model")
    return None


class SentencePieceTokenizer(SentencePieceBackend):
    vocab_files_names: ClassVar[dict[str, str]] = {"vocab_file": "spiece.model"}

    def __init__(self, **options: Any) -> None:
        self.lower_case = bool(options.pop("do_lower_case", False))
        super().__init__(**options | {"legacy": True, "special_tokens_pattern": "none"})

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return self.sp_model.encode(text.lower() if self.lower_case else text, out_type=str)

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **_: Any) -> str:
        pieces = []
        for token_id in [token_ids] if isinstance(token_ids, int) else token_ids:
            added = self._added_tokens_decoder.get(token_id)
            is_piece = token_id < self.vocab_size
            is_special = (is_piece and self.sp_model.is_control(token_id)) or (
                added is not None and added.special
            )
            piece = self.sp_model.id_to_piece(token_id) if is_piece else str(added or "")
            if not is_special:
                pieces.append(piece)
            elif not skip_special_tokens:
                pieces.extend(list(piece))  # letter by letter: SentencePiece would drop it whole
        return self.sp_model.decode_pieces(pieces) if pieces else ""
