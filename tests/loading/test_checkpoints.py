"""Checkpoints as people save them: what could change an answer is honoured, or refused."""

import base64
import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from minipaged import LLM
from minipaged.models import families
from minipaged.parity import load_reference
from support.checkpoints import (
    MULTIMODAL,
    assert_loads_as,
    edit_config,
    edit_json,
    edit_weights,
    rename_weights,
    tiny_multimodal,
)
from support.harness import assert_matches_hf, forcing, generate, greedy, harsh_llm
from support.tiny import FAMILIES, OTHERS, byte_tokenizer, random_ids, tiny_model

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def warnings(caplog):
    """What has been said since the last call, apart from the size of the pool."""

    caplog.set_level(logging.INFO, "minipaged")

    def take():
        said = [each.getMessage() for each in caplog.records if each.name == "minipaged"]
        caplog.clear()
        return "\n".join(each for each in said if not each.startswith(("Running", "KV", "The KV")))

    return take


@pytest.fixture
def chatml(folder):
    """Its template ends a turn with a token that no config names."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return harsh_llm(folder)


def saying(llm, text, **options):
    token_ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return greedy(len(token_ids), logits_processors=[forcing(token_ids)], **options)


@pytest.mark.parametrize("end", ["</s>", "<|im_end|>"])
def test_a_chat_stops_at_the_end_of_its_turn_and_generate_does_not(chatml, end):
    said = f"Yes{end}user: No"
    assert chatml.engine.validator.end_token_ids == set()
    (answer,) = chatml.chat(HELLO, saying(chatml, said))[0].outputs
    assert (answer.text, answer.finish_reason) == ("Yes", "stop")
    assert "".join(chatml.stream(HELLO, saying(chatml, said))) == "Yes"
    assert generate(chatml, "Hi", saying(chatml, said)).text == "Yesuser: No"
    (answer,) = chatml.chat(HELLO, saying(chatml, said, ignore_eos=True))[0].outputs
    assert answer.text == "Yesuser: No"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}{% if not loop.last %}<end>{% endif %}{% endfor %}",
        "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{% for m in messages %}{{ m.content }} <end>\n{% endfor %}",
    ],
    ids=["leaves the last turn open", "insists on a system message"],
)
def test_the_end_of_a_turn_in_other_templates(folder, template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<end>"])  # and not as a special token
    llm = harsh_llm(folder, tokenizer=tokenizer)
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    (result,) = llm.chat(messages, saying(llm, "Yes<end>more"), chat_template=template)
    assert result.outputs[0].text == "Yes"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "before"),
    [
        ("<|im_start|>", "a<s>b"),
        ("<|im_start|>user", "a<s>b<|im_start|>us\n"),
        ("\n<|im_start|>", "a<s>b<|im_start|>us"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(chatml, stop, before, skip):
    said = "a<s>b<|im_start|>us\n<|im_start|>user: more"
    shown = before.replace("<s>", "").replace("<|im_start|>", "") if skip else before
    options = {"stop": [stop], "skip_special_tokens": skip}
    answer = generate(chatml, "Hi", saying(chatml, said, **options))
    assert (answer.text, answer.stop_reason) == (shown, stop)
    kept = saying(chatml, said, include_stop_str_in_output=True, **options)
    assert "".join(chatml.stream("Hi", kept)) == shown + stop


def test_a_special_token_that_began_no_stop_stays_hidden(chatml):
    params = saying(chatml, "a<|im_start|>u", stop=["<|im_start|>user"])
    assert generate(chatml, "Hi", params).text == "au"


@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_a_clean_checkpoint_gets_no_warning(family, tmp_path, warnings):
    tiny_model(family).save_pretrained(tmp_path)
    harsh_llm(tmp_path, skip_tokenizer_init=True)
    assert warnings() == ""


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_config_that_leaves_out_part_of_the_decoder_is_refused(tmp_path, model_impl):
    def load():
        harsh_llm(tmp_path, skip_tokenizer_init=True, model_impl=model_impl)

    tiny_model("qwen2", use_sliding_window=False).save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1, layer_types=None)
    with pytest.raises(ValueError, match=r"no place.*layers\.1\.mlp\.up_proj") as refusal:
        load()
    assert "layers.0" not in str(refusal.value)
    edit_config(tmp_path, num_nextn_predict_layers=1)  # then the last layer only guesses ahead
    load()
    edit_config(tmp_path, model_type="mistral", num_hidden_layers=2)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.q_proj\.bias"):
        load()


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize("name", ["lm_head.bias", "model.norm.bias", "model.embed_norm.weight"])
def test_an_unread_tensor_around_the_layers_is_refused(folder, name, model_impl):
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(3)}))
    with pytest.raises(ValueError, match=f"no place for these tensors: .'{name}'"):
        harsh_llm(folder, model_impl=model_impl)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_other_heads_and_saved_buffers_are_left_out(folder, model_impl, warnings):
    names = ["v_head.summary.weight", "model.mtp_layers.0.weight", "model.vision_tower.weight"]
    names += [f"model.layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached")]
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(3) for name in names}))
    assert_loads_as(folder, tiny_model("llama"), model_impl=model_impl)
    assert "v_head.summary.weight" in (said := warnings()) and "rotary_emb" not in said


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mixtral", "exaone"])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"model.{name}",
        lambda name: f"policy.net.{name}",
        lambda name: "_orig_mod." + name.replace(".1.", ".1._checkpoint_wrapped_module."),
    ],
    ids=["ddp", "lightning", "own", "compiled"],
)
def test_a_training_wrappers_prefix(family, rename, tmp_path, warnings):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    rename_weights(tmp_path, rename)
    assert_loads_as(tmp_path, model)
    assert warnings() == ""
    torch.testing.assert_close(load_reference(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_tensor_of_integers_is_refused(tmp_path, name):
    tiny_model("qwen2").save_pretrained(tmp_path)
    name = f"model.layers.0.self_attn.q_proj.{name}"
    edit_weights(tmp_path, lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    with pytest.raises(ValueError, match="quantisation is not supported"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)


def test_two_tensors_for_one_place_are_refused(folder):
    edit_weights(folder, lambda tensors: tensors.update({"norm.weight": torch.ones(72)}))
    with pytest.raises(ValueError, match=r"'norm\.weight' twice"):
        LLM(folder)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_whole_file_beside_shards_is_refused(family, tmp_path):
    new, index = tiny_model(family), tmp_path / "model.safetensors.index.json"
    tiny_model(family, initializer_range=0.2).save_pretrained(tmp_path, max_shard_size="100KB")
    save_file(new.state_dict(), tmp_path / "model.safetensors")
    shards, listing = sorted(tmp_path.glob("model-*")), index.read_text()
    both = r"two checkpoints: model\.safetensors, and model\.safetensors\.index\.json"
    with pytest.raises(ValueError, match=both):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
    with pytest.raises(ValueError, match=both):
        load_reference(tmp_path)
    shards.pop().unlink()  # they may be new, and still being copied
    with pytest.raises(ValueError, match=both):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
    index.unlink()
    with pytest.raises(ValueError, match=f"model.safetensors, and {shards[0].name}"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
    for shard in shards:
        shard.unlink()
    index.write_text(listing)
    assert_loads_as(tmp_path, new)


def test_shards_of_two_saves_are_refused(tmp_path):
    model, index = tiny_model("llama"), tmp_path / "model.safetensors.index.json"
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shard_of = json.loads(index.read_text())["weight_map"]
    name, last = "model.embed_tokens.weight", max(shard_of.values())
    assert shard_of[name] != last
    stray = shutil.copy(tmp_path / last, tmp_path / "model-00001-of-00099.safetensors")
    with pytest.raises(ValueError, match=r"two checkpoints.*00001-of-00099"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
    stray.unlink()

    tensor = model.state_dict()[name]
    edit_weights(tmp_path, lambda tensors: tensors.update({name: tensor + 1}), last)
    with pytest.raises(ValueError, match=f"two saves: {last}.*embed_tokens"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
    edit_weights(tmp_path, lambda tensors: tensors.update({name: tensor}), last)
    assert_loads_as(tmp_path, model)
    for shard in (last, shard_of[name]):
        edit_weights(tmp_path, lambda tensors: tensors.pop(name), shard)
    with pytest.raises(ValueError, match=r"no tensor '.*embed_tokens\.weight'"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_beside_safetensors_must_be_the_same_model(folder, zipped):
    model, pickle = tiny_model("llama"), folder / "pytorch_model.bin"
    pickle.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_loads_as(folder, model)
    tensors = {name: tensor.half() for name, tensor in model.state_dict().items()}
    torch.save(tensors, pickle, _use_new_zipfile_serialization=zipped)
    assert_loads_as(folder, model)
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1.01
    torch.save(tensors, pickle, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"model\.safetensors, and pytorch_model\.bin.*up_proj"):
        harsh_llm(folder)


def test_two_formats_may_have_been_rounded_differently(folder):
    tensors = tiny_model("llama").state_dict()
    pickled = {name: tensor.half() for name, tensor in tensors.items()}
    save_file(
        {name: each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    torch.save(pickled, folder / "pytorch_model.bin")
    harsh_llm(folder)
    pickled["model.norm.weight"] *= 1.02
    torch.save(pickled, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"two checkpoints.*whose norm\.weight differs"):
        harsh_llm(folder)


def test_what_older_tools_leave_behind_does_no_harm(folder, warnings):
    model = load_reference(folder)
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    torch.save(model.state_dict() | {"step": 3}, folder / "pytorch_model.bin")
    shard_of = dict.fromkeys([*model.state_dict(), "never.saved"], "pytorch_model.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    edit_config(folder, num_return_sequences=3, max_length=20, typical_p=1.0, num_beam_groups=1)
    assert_loads_as(folder, model)
    assert warnings() == ""


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sampling_settings_in_the_models_own_config(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, do_sample=True, temperature=0.3, top_p=0.8, eos_token_id=[4, 5])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    llm = harsh_llm(tmp_path, skip_tokenizer_init=True)
    ours = llm.get_default_sampling_params()
    assert (ours.temperature, ours.top_p) == (theirs.temperature, theirs.top_p) == (0.3, 0.8)
    assert llm.engine.validator.end_token_ids == set(theirs.eos_token_id)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("value", ["1", ["</s>"], 1.5, [[1]]], ids=str)
def test_an_end_token_that_is_no_integer(folder, name, value):
    edit_json(folder / name, eos_token_id=value)
    with pytest.raises(ValueError, match="eos_token_id"):
        LLM(folder)


@pytest.mark.parametrize(
    ("family", "strays"),
    [
        ("gpt2", {"num_key_value_heads": 1, "head_dim": 64}),
        ("opt", {"num_key_value_heads": 4, "alibi": True}),
        ("olmo2", {"mamba_n_heads": 8}),
    ],
)
def test_keys_that_the_model_never_reads_change_nothing(family, strays, tmp_path):
    tiny_model(family, tie_word_embeddings=False).save_pretrained(tmp_path)
    edit_config(tmp_path, **strays)
    assert_loads_as(tmp_path, load_reference(tmp_path))


def test_a_hybrid_with_one_state_space_layer_is_still_refused():
    with pytest.raises(ValueError, match="state-space"):
        harsh_llm(tiny_model("granitemoehybrid", layer_types=["mamba", "attention"]))


def test_every_multimodal_family_is_tested():
    assert tuple(MULTIMODAL) == families.MULTIMODAL


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(family, backend, tmp_path, warnings):
    model = tiny_multimodal(family)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    given = tmp_path if backend == "cpu" else model
    options = {"block_size": 4, "max_num_batched_tokens": 7, "attention_backend": backend}
    llm = harsh_llm(given, skip_tokenizer_init=True, **options)
    prompts = [random_ids(length, seed=length) for length in (13, 21, 4)]
    assert_matches_hf(llm, load_reference(tmp_path), prompts, 16)
    assert "not used" not in warnings()


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_multimodal_checkpoint_with_a_tied_head(family, tmp_path):
    tiny_multimodal(family, tied=True).save_pretrained(tmp_path)
    assert not any("lm_head" in name for name in load_file(tmp_path / "model.safetensors"))
    prompt, llm = random_ids(9), harsh_llm(tmp_path, skip_tokenizer_init=True)
    (result,) = llm.generate({"prompt_token_ids": prompt}, greedy(1, prompt_logprobs=0))
    logprobs = load_reference(tmp_path)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    ours = [
        row[token].logprob for token, row in [*zip(prompt, result.prompt_logprobs, strict=True)][1:]
    ]
    assert ours == pytest.approx(logprobs[range(8), prompt[1:]].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_an_unread_tensor_of_a_multimodal_checkpoints_decoder_is_refused(family, tmp_path):
    tiny_multimodal(family).save_pretrained(tmp_path)
    extra = {"language_model.model.embed_norm.weight": torch.ones(3)}
    edit_weights(tmp_path, lambda tensors: tensors.update(extra))
    with pytest.raises(ValueError, match=r"no place for these tensors.*embed_norm"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)


def test_gemma_4_stores_projections_that_its_sharing_layers_never_use(tmp_path):
    model = tiny_multimodal("gemma4")
    model.save_pretrained(tmp_path)
    extra = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(32, 72)}
    edit_weights(tmp_path, lambda tensors: tensors.update(extra))
    assert_loads_as(tmp_path, model)


def test_a_text_model_that_is_saved_under_its_multimodal_names(tmp_path):
    model = tiny_model("qwen3_5_text")
    model.save_pretrained(tmp_path)
    rename_weights(tmp_path, lambda name: name.replace("model.", "model.language_model.", 1))
    edit_weights(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))
    assert_loads_as(tmp_path, model)


def test_a_tekken_tokenizer(tmp_path):
    """`make test-clients` runs this with mistral-common installed."""
    tiny_model("mistral").save_pretrained(tmp_path)
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "version": "v7", "default_vocab_size": 262}
        | {"num_vocab_tokens": 257, "default_num_special_tokens": 5},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (result,) = harsh_llm(tmp_path).generate("hi!", greedy(4, stop="zzz"))
    assert result.prompt_token_ids[-2:] == [261, 5 + ord("!")] and result.outputs[0].text


def test_what_is_not_a_checkpoint_is_called_what_it_is(folder, tmp_path):
    for given, problem in [
        (folder / "model.safetensors", "is a file. Give the folder"),
        (tmp_path, "Did you mean .*model"),
    ]:
        with pytest.raises(ValueError, match=problem):
            LLM(given)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        LLM(folder)
    (folder / "model.safetensors").unlink()
    torch.save({"state_dict": {}, "epoch": 3}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"'epoch'.*state_dict alone"):
        LLM(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma"])
def test_a_folder_without_tokenizer_files(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has no tokenizer files.*--tokenizer"):
        LLM(tmp_path)
