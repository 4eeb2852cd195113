"""The help of `chat`."""

from treadle.recipes.chat.settings import ChatSettings
from treadle.recipes.shared.guide import EXAMPLE_MODEL, Guide, tuning_defaults


def chat_defaults(settings: ChatSettings) -> dict[str, str]:
    return {
        **tuning_defaults(),
        "seq_len": "2048; less on small data, and more if an example needs it",
        "batch_rows": "16, or fewer on small data so that an epoch has at least 64 steps",
    }


CHAT_GUIDE = Guide(
    title="Supervised fine-tuning (SFT) on chats, in full or with LoRA.",
    details="The model's chat template formats the data, and only the assistant's turns count in the loss.",
    example={"init": EXAMPLE_MODEL, "data": "chats.jsonl", "adapter.rank": "16"},
    flags=(
        *("init", "data", "optim.lr", "adapter.rank", "adapter.alpha", "quantize"),
        *("epochs", "batch_rows", "seq_len", "recompute"),
    ),
    defaults=chat_defaults,
)
