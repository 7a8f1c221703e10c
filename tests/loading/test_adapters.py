"""LoRA adapters, against PEFT's own unmerged forward pass."""

import json
import logging
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from typer.testing import CliRunner

from minipaged import LLM, parity
from minipaged.cli import app
from minipaged.loading.conversion import to_transformers
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.pretrained import Pretrained
from minipaged.parity import load_reference, reference_greedy
from support.checkpoints import assert_loads_as, edit_json, edit_weights, tiny_multimodal
from support.harness import generate, greedy, harsh_llm, run_python
from support.tiny import VOCAB_SIZE, byte_tokenizer, random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {"target_modules": "all-linear"}
PROMPT = random_ids(20)
TENSORS = "adapter_model.safetensors"


def fine_tune(base, folder, new_tokens=0, config=None, **options):
    """Saves `folder`/base and `folder`/adapter. Returns the adapted model."""
    base.save_pretrained(folder / "base")
    base.name_or_path = str(folder / "base")
    before = reference_greedy(base.float(), PROMPT, 8).token_ids
    if new_tokens:
        base.resize_token_embeddings(VOCAB_SIZE + new_tokens, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(base, config or LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    assert reference_greedy(model.get_base_model(), PROMPT, 8).token_ids != before
    return model.get_base_model()


@pytest.fixture
def adapted(tmp_path):
    model = fine_tune(tiny_model("llama"), tmp_path, **ALL)
    byte_tokenizer().save_pretrained(tmp_path / "base")
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("lfm3", ALL),
        ("qwen3_5_text", ALL),
        ("llama", ALL | {"use_rslora": True}),
        ("llama", ALL | {"use_dora": True}),
        ("llama", ALL | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 11}}),
        ("llama", {"layers_to_transform": [1], "modules_to_save": ["norm", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"new_tokens": 9}),
        ("qwen2", ALL | {"bias": "all"}),
        ("gpt2", ALL),
        ("gpt2", ALL | {"use_dora": True, "bias": "lora_only"}),
        # Its head is tied.
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"new_tokens": 9, "modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"new_tokens": 9, "target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen3", {"new_tokens": 9, "target_modules": ["lm_head"]}),
        # On Transformers' code.
        ("phi3", ALL),
        ("gpt_neox", ALL | {"new_tokens": 4}),
        ("opt", ALL),
        ("granite", ALL),
        ("olmo2", {"target_modules": ["embed_tokens", "v_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_a_folder_with_only_an_adapter_gives_pefts_logits(family, options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "minipaged")
    model = fine_tune(tiny_model(family), tmp_path, **options)
    assert_loads_as(tmp_path / "adapter", model)
    assert [
        each for each in caplog.records if each.name == "minipaged" and "used" in each.msg
    ] == []


def test_weights_beside_an_adapter_are_not_guessed_at(adapted, tmp_path, backend):
    folder = shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/long/gone")
    with pytest.raises(ValueError, match=r"/long/gone.*move the adapter_\*.*folder's own path"):
        harsh_llm(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    assert_loads_as(folder, adapted, attention_backend=backend)
    assert_loads_as(folder, load_reference(folder))


def merged(folder, dtype=torch.float32):
    return PeftModel.from_pretrained(tiny_model("llama").to(dtype), folder).merge_and_unload()


@pytest.mark.parametrize("is_merged", [False, True])
def test_weights_that_already_hold_their_adapter_do_not_get_it_twice(
    adapted, tmp_path, caplog, is_merged
):
    folder = tmp_path / "adapter"
    (merged(folder) if is_merged else tiny_model("llama")).save_pretrained(folder)
    with caplog.at_level(logging.INFO, "minipaged"):
        assert_loads_as(folder, adapted)
    assert ("already hold" in caplog.text) == is_merged != ("Merging the adapter" in caplog.text)
    assert_loads_as(folder, load_reference(folder))


def test_a_merge_is_known_in_16_bits_and_despite_a_layer_that_learned_nothing(adapted, tmp_path):
    folder = tmp_path / "adapter"
    edit_weights(folder, lambda tensors: tensors[min(tensors)].zero_(), TENSORS)
    merged(folder, torch.bfloat16).save_pretrained(folder)
    assert Pretrained.open(folder, None, False).adapter is None


def test_weights_that_hold_most_of_their_adapter_are_refused(adapted, tmp_path):
    folder = tmp_path / "adapter"
    edit_json(folder / "adapter_config.json", lora_alpha=5)  # like an earlier step of the training
    merged(folder).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", lora_alpha=6)
    with pytest.raises(ValueError, match="fits neither case"):
        harsh_llm(folder)


def test_two_saves_of_an_adapter_are_refused(adapted, tmp_path):
    folder = tmp_path / "adapter"
    tensors = load_file(folder / TENSORS)
    torch.save({name: 2 * each for name, each in tensors.items()}, folder / "adapter_model.bin")
    with pytest.raises(ValueError, match=r"two checkpoints.*adapter_model\.bin"):
        harsh_llm(folder)


def test_a_changed_config_beside_an_adapter_is_refused(adapted, tmp_path):
    config = json.loads((tmp_path / "base" / "config.json").read_text())
    older_spelling = {"rope_theta": config.pop("rope_parameters")["rope_theta"]}
    training = {"use_cache": False, "attention_dropout": 0.1, "trainer_version": 2}
    path = tmp_path / "adapter" / "config.json"
    path.write_text(json.dumps(config | older_spelling | training))
    assert_loads_as(tmp_path / "adapter", adapted)
    edit_json(path, rms_norm_eps=0.1, rope_theta=5e5)
    with pytest.raises(ValueError, match=r"base's in \['rms_norm_eps', 'rope_parameters'\]"):
        harsh_llm(tmp_path / "adapter")


def test_an_adapter_of_a_multimodal_checkpoints_text_model(tmp_path):
    tiny_multimodal("gemma3").save_pretrained(tmp_path / "whole")
    text = Pretrained.open(tmp_path / "whole", None, False)
    model = fine_tune(to_transformers(text.checkpoint(), text.config)[0], tmp_path, **ALL)
    edit_json(
        tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=text.origin.name
    )
    assert_loads_as(tmp_path / "adapter", model)
    assert_loads_as(tmp_path / "adapter", load_reference(tmp_path / "adapter"))


def test_an_update_is_not_rounded_to_a_bfloat16_base(tmp_path):
    base = tiny_model("llama")
    for parameter in base.parameters():  # and not RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    model = fine_tune(base, tmp_path, **ALL)
    assert_loads_as(tmp_path / "adapter", model)


def test_an_adapter_of_a_multimodal_model(tmp_path):
    targets = ["q_proj", "v_proj"]  # which the vision tower has too
    model = fine_tune(tiny_multimodal("gemma3"), tmp_path, target_modules=targets)
    assert_loads_as(tmp_path / "adapter", model)
    assert_loads_as(tmp_path / "adapter", load_reference(tmp_path / "adapter"))


@pytest.mark.posix
def test_every_rank_merges_it(adapted, tmp_path):
    with LLM(tmp_path / "adapter", tensor_parallel_size=2, device="cpu", num_blocks=9) as llm:
        ours = generate(llm, PROMPT, greedy(8)).token_ids
    assert ours == reference_greedy(adapted, PROMPT, 8).token_ids


def test_the_adapters_own_tokenizer_template_and_end_token_win(adapted, tmp_path):
    folder = tmp_path / "adapter"
    assert "user:" in harsh_llm(folder).get_tokenizer().chat_template.replace(
        "{{ m.role }}", "user"
    )
    (folder / "chat_template.jinja").write_text("{{ 'mine' }}")
    assert harsh_llm(folder).get_tokenizer().chat_template == "{{ 'mine' }}"
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    llm = harsh_llm(folder)
    assert len(llm.get_tokenizer()) == 259 and llm.engine.validator.end_token_ids == {7}
    (folder / "generation_config.json").write_text('{"max_new_tokens": 9}')
    edit_json(tmp_path / "base" / "generation_config.json", eos_token_id=[8.0])
    assert harsh_llm(folder).engine.validator.end_token_ids == {8}


def verify(folder):
    return CliRunner().invoke(app, ["verify", str(folder), "--device", "cpu", "--max-tokens", "8"])


def test_verify_compares_with_peft_and_so_finds_a_wrong_merge(adapted, tmp_path, monkeypatch):
    assert "4 of 4 answers equal" in verify(tmp_path / "adapter").stdout
    monkeypatch.setattr(Adapter, "scale", lambda *_: 0.0)
    assert verify(tmp_path / "adapter").exit_code == 1


def test_without_peft_nothing_can_verify_a_merge(adapted, tmp_path, monkeypatch):
    monkeypatch.setattr(parity, "find_spec", lambda _: None)
    assert "pip install peft" in str(verify(tmp_path / "adapter").exception)


def test_without_peft_and_triton_only_the_triton_back_end_is_missing(adapted, tmp_path):
    script = f"""
import sys
sys.modules["peft"] = sys.modules["triton"] = None
from support.harness import generate, greedy, harsh_llm
print(generate(harsh_llm(sys.argv[1]), {PROMPT}, greedy(8)).token_ids)
harsh_llm(sys.argv[1], attention_backend="triton")
"""
    run = run_python("-c", script, tmp_path / "adapter")
    assert run.stdout == f"{reference_greedy(adapted, PROMPT, 8).token_ids}\n", run.stderr
    assert "needs Triton, which is not installed" in run.stderr


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'.*merge_and_unload"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_novelty": True}, "use_novelty.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_dora": True}, "use_dora=True"),
        ({"r": 5}, "does not fit.*r=5"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": "/long/gone"}, "base_model_name_or_path.*/long/gone"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_name(adapted, tmp_path, changes, problem):
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=problem):
        harsh_llm(tmp_path / "adapter")


def test_what_trainers_note_beside_an_adapter_changes_nothing(adapted, tmp_path):
    path = tmp_path / "adapter" / "adapter_config.json"
    edit_json(path, unsloth_training_method="qlora", unsloth_load_in_4bit=True)
    edit_json(path, corda_config={"corda_method": "ipm"})  # left when PEFT converts to plain LoRA
    assert_loads_as(path.parent, adapted)


def test_a_config_that_describes_no_model_is_not_compared_with_the_bases(adapted, tmp_path):
    shutil.copy(tmp_path / "adapter" / "adapter_config.json", tmp_path / "adapter" / "config.json")
    assert_loads_as(tmp_path / "adapter", adapted)


def test_an_unknown_option_that_is_off_changes_nothing(adapted, tmp_path):
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_novelty=False, novel_config=None)
    assert_loads_as(tmp_path / "adapter", adapted)


def test_another_kind_of_adapter_is_refused(tmp_path):
    fine_tune(tiny_model("llama"), tmp_path, config=IA3Config(task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match=r"peft_type.*IA3"):
        harsh_llm(tmp_path / "adapter")


def test_the_wrong_base_and_half_an_adapter_are_refused(adapted, tmp_path):
    folder = tmp_path / "adapter"
    with pytest.raises(ValueError, match="has a PEFT adapter"):
        harsh_llm(adapted)
    for options, problem in [
        ({"num_hidden_layers": 1}, "layers.1.*the base model's files lack"),
        ({"intermediate_size": 64}, "does not fit this base"),
    ]:
        tiny_model("llama", **options).save_pretrained(tmp_path / "base")
        with pytest.raises(ValueError, match=problem):
            harsh_llm(folder)
    edit_weights(folder, dict.clear, TENSORS)
    with pytest.raises(ValueError, match="holds no tensors"):
        harsh_llm(folder)
    (folder / TENSORS).rename(tmp_path / "base" / TENSORS)
    with pytest.raises(ValueError, match="no adapter_model file"):
        harsh_llm(folder)
    with pytest.raises(ValueError, match=r"no adapter_config\.json"):
        harsh_llm(tmp_path / "base")
    tiny_model("llama").save_pretrained(folder)  # the base, or the merged model?
    with pytest.raises(ValueError, match=r"no adapter_model file.*delete adapter_config"):
        harsh_llm(folder)


def test_tokens_added_to_gemma_4_need_rows_in_both_its_tables(tmp_path):
    def adapt(*saved):
        base = tiny_model("gemma4_text", enable_moe_block=False)
        options = {
            "target_modules": ["q_proj"],
            "modules_to_save": ["embed_tokens", "lm_head", *saved],
        }
        return fine_tune(base, tmp_path, new_tokens=3, **options)

    assert_loads_as(tmp_path / "adapter", adapt("embed_tokens_per_layer"))
    adapt()
    with pytest.raises(ValueError, match=r"vocab_size_per_layer_input must be .* at least 266"):
        LLM(tmp_path / "adapter", skip_tokenizer_init=True)
