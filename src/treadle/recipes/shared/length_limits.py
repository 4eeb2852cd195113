"""How long an example may be when the user does not say, and how much of the data that may cost."""

from treadle.errors import InputError

USUAL_SEQ_LEN = 2048
"""The default sequence length of the recipes that tune a decoder, unless the data needs more or fills less."""
LONGEST_DEFAULT_EXAMPLE = 32_768
"""In tokens. The default limit is the model's context, but a longer one would outgrow most devices' memory."""
LARGEST_DEFAULT_LOSS = 0.05
"""The share of a source that a limit which the user did not choose may drop or cut."""


def check_few_too_long(source: str, too_long: int, total: int, limit: int, remedy: str) -> None:
    """For a limit that the user did not give. `remedy` names the flag with which they accept or raise it."""
    if too_long > LARGEST_DEFAULT_LOSS * total:
        raise InputError(
            f"{source}: {too_long:,} of {total:,} examples ({too_long / total:.0%}) are longer than {limit:,} tokens, "
            f"which is the most that this model takes by default. {remedy}"
        )
