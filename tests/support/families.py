"""A tiny job of each family, on the guides' made-up files."""

from support import TESTS, chat, guide_data, job

NAMES = ("dense", "moe", "looped", "lora", "encoder", "classifier", "writer")
DECODER = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def prepare(folder):
    guide_data.write(folder)
    chat.write_decoder(folder / "decoder", **DECODER, num_hidden_layers=3, max_position_embeddings=512)
    return folder


def tiny_job(name, folder, **changes):
    encoder = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    experts = DECODER | {"num_experts": 4, "moe_intermediate_size": 16, "sliding_window": 24}
    recipe, data, settings = {
        "dense": ("quick", "docs", {"isolate_documents": True, "model.depth": 3, "tokenizer": "bytes"}),
        "moe": ("moe-laptop", "docs", {"model": experts, "tokenizer": "bytes"}),
        "looped": ("chat", "chats.jsonl", {"init": TESTS / "golden/looped/tiny/model", "loops": (1, 2, 3)}),
        "lora": ("chat", "chats.jsonl", {"init": folder / "decoder", "adapter.rank": 4}),
        "encoder": ("encoder-laptop", "labels.csv", {"model": encoder, "window": {"start": 4, "end": 64, "step": 4}}),
        "classifier": ("classifier", "labels.csv", {"model": encoder}),
        "writer": ("writer", "questions.json", {"init": folder / "decoder", "kl_base": 0.5, "seq_len": 512}),
    }[name]
    common = {"data": folder / data, "steps": 6, "seq_len": 256, "batch_rows": 2}
    return job(recipe, **(common | settings | changes))
