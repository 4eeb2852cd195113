"""What a Hub model's folder says is honoured or refused, and outlasts fine-tuning and export."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle.batch import Batch
from treadle.models.hf.causal import HFCausalLM
from treadle.models.weights import read_weights
from treadle.step import Trainer

from support import job, refused, relative_error, run, story, write_ids, write_jsonl
from support.chat import QWEN3, their_logprobs, tokenizer, turns, write_decoder, write_dialogues, write_foreign

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3, "intermediate_size": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
ONE_STEP = ("--steps", 1, "--holdout", 0)
CHAT_STEP = (*ONE_STEP, "--sample-replies", 0)


def theirs(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).eval()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("recipe", ["quick", "chat", "lora"])
@pytest.mark.parametrize("native", [True, False])
def test_stop_ids_and_sampling_defaults_outlast_training_and_export(recipe, native, tmp_path):
    from transformers import GenerationConfig

    base = write_decoder(tmp_path / "base") if native else write_foreign(tmp_path / "base", "gemma2", **SMALL)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    edit(base / "generation_config.json", eos_token_id=[2, 7], **sampling)
    if recipe == "quick":
        (tmp_path / "story.txt").write_text(story(60), encoding="utf-8")
        flags = ("quick", "--data", tmp_path / "story.txt", *ONE_STEP)
    else:
        flags = ("chat", "--data", write_dialogues(tmp_path, 8), *CHAT_STEP)
    if recipe == "lora":
        flags += ("--adapter.rank", 2)
    run("train", *flags, "--init", base, "--out", tmp_path / "run")
    run("export", tmp_path / "run", "--out", tmp_path / "export")
    written = GenerationConfig.from_pretrained(tmp_path / "export")
    stop_ids = [2, 7] if recipe == "quick" else [2, 4, 7]
    assert sorted(written.eos_token_id) == sorted(treadle.load(tmp_path / "run").stop_ids()) == stop_ids
    assert {key: getattr(written, key) for key in sampling} == sampling


def test_without_a_generation_config_the_stop_ids_are_those_of_the_model_config(tmp_path):
    base = write_decoder(tmp_path / "base")
    (base / "generation_config.json").unlink()
    edit(base / "config.json", eos_token_id=[2, 7])
    assert treadle.load(base).stop_ids() == theirs(base).generation_config.eos_token_id == [2, 7]


def test_a_stored_head_that_differs_from_its_tied_embedding_is_refused(tmp_path):
    base = write_foreign(tmp_path / "base", "gemma2", **SMALL)
    tensors = load_file(base / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    ids = list(range(20, 30))
    save_file(tensors | {"lm_head.weight": embedding.clone()}, base / "model.safetensors")
    assert treadle.load(base).logprobs(ids) == pytest.approx(their_logprobs(theirs(base), ids).tolist(), abs=1e-4)
    save_file(tensors | {"lm_head.weight": embedding.flip(0)}, base / "model.safetensors")
    assert "tie_word_embeddings" in refused("sample", base)
    edit(base / "config.json", tie_word_embeddings=False)
    assert treadle.load(base).logprobs(ids) == pytest.approx(their_logprobs(theirs(base), ids).tolist(), abs=1e-4)


def test_a_decoder_that_attends_both_ways_is_refused(tmp_path):
    base = write_foreign(tmp_path / "base", "gemma3_text", **SMALL, use_bidirectional_attention=True)
    assert "use_bidirectional_attention" in refused("sample", base)


def test_a_single_file_of_weights_wins_over_an_index(tmp_path):
    save_file({"w": torch.zeros(1)}, tmp_path / "model-00001-of-00001.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-00001-of-00001.safetensors"}}')
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    assert read_weights(tmp_path)["w"]().item() == 1


@pytest.mark.parametrize("sharded", [False, True])
def test_under_longrope_a_document_does_not_depend_on_its_neighbours(sharded, tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    base = write_foreign(tmp_path / "base", "phi3", **SMALL, **lengths, rope_parameters=rope)
    monkeypatch.setattr(HFCausalLM, "is_sharded", lambda _: sharded)
    model, reference = treadle.load(base).model, theirs(base)
    documents = [list(range(20, 20 + length)) for length in (19, 17, 16, 13, 3)]
    with torch.no_grad():
        hidden = model(Batch.of_documents(documents)).hidden
        for row, ids in enumerate(documents):
            wanted = reference.model(torch.tensor([ids])).last_hidden_state[0]
            assert relative_error(hidden[row, : len(ids)], wanted) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_pretraining_adds_each_documents_balancing_loss_as_transformers_computes_it(family, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}
    base = write_foreign(tmp_path / "base", family, **SMALL, **experts)
    data = write_ids(tmp_path / "ids.jsonl", [9, 14, 11, 5] * 8)
    settings = {"seq_len": 32, "batch_rows": 2, "micro_rows": 1, "steps": 1, "holdout": 0, "isolate_documents": True}
    trainer, reference = Trainer(job("dense", init=base, data=data, **settings)), theirs(base)
    trainer.backward(0)
    batch = trainer.job.stream.rows(0, 0, 2)
    loss = 0
    for row in range(2):
        for document in batch.documents[row].unique():
            own = batch.documents[row] == document
            output = reference(batch.tokens[row, own][None], output_router_logits=True)
            losses = torch.nn.functional.cross_entropy(output.logits[0], batch.targets[row, own], reduction="none")
            loss = loss + losses @ batch.weights[row, own] / batch.weights.sum()
            loss = loss + 0.5 * output.aux_loss * own.sum() / batch.real.sum()
    loss.backward()
    assert relative_error(trainer.optimizer.gradients(), {n: p.grad for n, p in reference.named_parameters()}) < 1e-5


def test_fine_tuning_balances_experts_only_where_the_config_or_the_user_asks(tmp_path):
    base = write_foreign(tmp_path / "base", "mixtral", **SMALL, num_local_experts=4, router_aux_loss_coef=0.02)
    assert job("chat", init=base).objective.penalty_weight == 0
    assert job("chat", init=base, balance_weight=0.1).objective.penalty_weight == 0.1
    edit(base / "config.json", output_router_logits=True)
    assert job("chat", init=base).objective.penalty_weight == 0.02
    assert "no load-balancing loss" in refused("plan", "quick", "--balance-weight", 0.1)


@pytest.mark.parametrize(("family", "text_family"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_a_model_that_reads_images_keeps_its_tower_and_its_processor(family, text_family, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    words, base = tokenizer(), tmp_path / "base"
    text = SMALL | {"vocab_size": words.size, "model_type": text_family}
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    before = AutoModelForImageTextToText.from_config(config)
    before.save_pretrained(base)
    words.save(base)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (base / name).write_text('{"size": 8}')
    run("train", "chat", "--init", base, "--data", write_dialogues(tmp_path, 8), *CHAT_STEP, "--out", tmp_path / "run")
    written = tmp_path / "run" / "model"
    assert len(list(written.glob("*processor_config.json"))) == 2
    after = AutoModelForImageTextToText.from_pretrained(written)
    assert relative_error(after.model.vision_tower.state_dict(), before.model.vision_tower.state_dict()) == 0
    ids = list(range(20, 30))
    assert treadle.load(written).logprobs(ids) == pytest.approx(their_logprobs(after, ids).tolist(), abs=1e-4)


def test_a_token_beyond_the_embedding_is_refused_only_if_the_data_uses_it(tmp_path):
    base, words = write_decoder(tmp_path / "base"), tokenizer(pad_token="<filler>")
    words.backend.add_special_tokens(["<filler>"])
    words.backend.add_tokens(["<picture>"])
    words.save(base)
    for word, uses_it in (("tea", False), ("<picture>", True)):
        texts = [f"Order {n}: {word} " * 4 for n in range(20)]
        files = {
            "chat": [{"messages": turns(text, "Yes.")} for text in texts],
            "quick": [{"text": text} for text in texts],
            "writer": [{"context": text, "prompt": "What?", "target": "That."} for text in texts],
        }
        for recipe, records in files.items():
            data = write_jsonl(tmp_path / f"{recipe}-{uses_it}.jsonl", records)
            flags = ("train", recipe, "--init", base, "--data", data, *ONE_STEP, "--out", data.with_suffix(""))
            if uses_it:
                assert "vocabulary" in refused(*flags)
            else:
                run(*flags)
    theirs(tmp_path / "chat-False" / "model")


def test_an_exported_template_has_its_variables_as_defaults(tmp_path):
    from transformers import AutoTokenizer

    base = write_decoder(tmp_path / "base", words=tokenizer("\n " + QWEN3.replace("{%-", "{%", 1) + "{{ shop }}"))
    variables = {"enable_thinking": False, "shop": 'Zoë\'s "tea" %}\n'}
    base_template = AutoTokenizer.from_pretrained(base)
    edit(base / "treadle.json", template_kwargs=variables)  # as a chat run leaves them
    run("export", base, "--out", tmp_path / "first")
    run("export", tmp_path / "first", "--out", tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.chat_template.count("set shop") == 1

    def prompt(words, **given):
        return words.apply_chat_template(turns("Tea?"), add_generation_prompt=True, tokenize=False, **given)

    assert prompt(exported) == prompt(base_template, **variables) != prompt(base_template)
    assert prompt(exported, enable_thinking=True, shop="x") == prompt(base_template, enable_thinking=True, shop="x")


def test_a_qwen2_with_another_tokenizer_is_exported_so_that_transformers_gives_the_same_ids(tmp_path):
    from transformers import AutoTokenizer, Qwen2Tokenizer

    base, text = write_foreign(tmp_path / "base", "qwen2", **SMALL), "Order 12. Yes, tea at 3."
    run("export", base, "--out", tmp_path / "other")
    ids = AutoTokenizer.from_pretrained(tmp_path / "other")(text, add_special_tokens=False)["input_ids"]
    assert ids == tokenizer().encode(text)
    wanted = their_logprobs(theirs(base), ids).tolist()
    assert their_logprobs(theirs(tmp_path / "other"), ids).tolist() == pytest.approx(wanted, abs=1e-5)

    Qwen2Tokenizer(vocab=tokenizer().backend.get_vocab(), merges=[], unk_token="<pad>").save_pretrained(base)
    run("export", base, "--out", tmp_path / "own")
    assert theirs(tmp_path / "own").config.model_type == "qwen2"


def test_a_model_whose_vision_tower_is_left_out_says_so(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = SMALL | {"vocab_size": 64, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    assert "Only the text model" in run("export", tmp_path / "base", "--out", tmp_path / "export").err
