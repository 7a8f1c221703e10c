"""The copy of the base's config.json that some trainers save beside an adapter."""

import re
from typing import Any

from minipaged.loading.lora.adapter import Adapter

# What a trainer changes in its copy, to no effect on the logits.
TRAINING_KEY = re.compile(
    r"_\w+|transformers_version|architectures|use_cache|vocab_size|dtype|\w+_token_id"
    r"|\w*(dropout|pdrop)\w*|id2label|label2id|output_\w+|return_dict|pretraining_tp"
    r"|initializer_range|router_aux_loss_coef|max_position_embeddings"
)


def require_same_config(adapter: Adapter, own: Any, base: Any) -> None:
    """Both are as Transformers has read them, so an option may be spelt the old way in one."""
    ours, theirs = own.to_dict(), base.to_dict()
    declared = type(base)().to_dict()
    changed = [
        key
        for key in sorted(declared)
        if ours.get(key) != theirs.get(key) and not TRAINING_KEY.fullmatch(key)
    ]
    if changed:
        raise ValueError(
            f"The config.json of {adapter.source.name!r} differs from its base's in {changed}. To "
            "use the base's, delete it. To use it, put it in a copy of the base, and name that as "
            f"base_model_name_or_path.{adapter.source.how_to_edit()}"
        )
