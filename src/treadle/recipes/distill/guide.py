"""The help of `distill`."""

from treadle.recipes.chat.guide import chat_defaults
from treadle.recipes.distill.settings import DistillSettings
from treadle.recipes.shared.guide import Guide


def _defaults(settings: DistillSettings) -> dict[str, str]:
    return chat_defaults(settings) | {
        "seq_len": "up to 2048 for chats, and 1024 for plain text",
        "batch_rows": "16, or fewer on small data; with --on-policy, 16 prompts",
        "eval_data": "a part of --data is held out",
    }


DISTILL_GUIDE = Guide(
    title="Knowledge distillation from a teacher model into a student.",
    details="The student, --init, learns the teacher's next-token distribution on chats, text or its own completions.",
    example={"init": "distilbert/distilgpt2", "teacher": "openai-community/gpt2", "data": "book.txt"},
    flags=(
        *("init", "teacher", "data", "loss", "on_policy", "temperature"),
        *("optim.lr", "adapter.rank", "epochs", "batch_rows", "seq_len"),
    ),
    defaults=_defaults,
)
