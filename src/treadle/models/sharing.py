"""When a decoder may compute once what the documents of a batch begin with."""

from treadle.batch import Batch
from treadle.models.base import Model
from treadle.models.cache import Cache
from treadle.models.changed import Changed
from treadle.ops.prefix import SharedPrefix, find_sharing


def shared_prefix(model: Model, batch: Batch, cache: Cache | None) -> SharedPrefix | None:
    """For a model whose tokens meet only in `attend_shared`."""
    if not batch.begin_alike or cache is not None:
        return None
    if isinstance(model, Changed):  # a block of the user's own may look at neighbouring slots
        return None
    return find_sharing(batch)
