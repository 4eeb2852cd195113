"""Where a branch leaves its parent. The branch keeps this in its settings, and so never needs the parent again."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.errors import SettingsError
from treadle.settings.run import Settings

TOKENIZER = "tokenizer"
"""In a branch's folder: its copy of the tokenizer that the parent learned."""


@dataclass(frozen=True, kw_only=True)
class Fork:
    checkpoint: str
    """The parent's checkpoint, or a .pt file."""
    content: str
    """A hash of its tensors."""
    step: int
    run: str | None = None
    """The parent's folder. A .pt file has none."""
    definition: dict[str, Any] = field(default_factory=dict)
    """The parent's, as in record.json."""
    legs: list[dict[str, Any]] = field(default_factory=list)
    """The order in which the runs before the fork read their data. See recipes/shared/ordering.py."""
    given: list[str] = field(default_factory=list)
    """The settings that the user chose, for the parent or for the branch."""
    vocab_size: int | None = None
    labels: list[str] = field(default_factory=list)
    """A classifier's, in the order of its head."""
    tokenizer: str | None = None
    """The folder that holds the tokenizer which the parent learned."""
    is_judged_alike: bool = True
    """False if a flag changes the evaluations without changing the run."""

    @staticmethod
    def of(settings: Settings) -> "Fork | None":
        if settings.fork is None:
            return None
        try:
            return Fork(**json.loads(settings.fork))
        except (TypeError, ValueError) as error:
            raise SettingsError(f"The setting fork is damaged ({error}). Remove it, and give --from.") from error

    def as_setting(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))
