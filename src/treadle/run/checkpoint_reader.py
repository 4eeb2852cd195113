"""PyTorch's checkpoint reader, for a bucket. In a file of its own because the base class is slow to import."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from torch.distributed.checkpoint import HuggingFaceStorageReader, LoadPlan, LoadPlanner
from torch.futures import Future

from treadle.run.checkpoint_mirror import Mirror


class BucketReader(HuggingFaceStorageReader):
    """Downloads only the files that this rank reads from, and keeps one on disk at a time."""

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(str(mirror.folder))
        self.mirror = mirror

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items_by_file = defaultdict(list)
        for item in plan.items:
            file = Path(self.storage_data[item.storage_index].relative_path)
            items_by_file[file].append(item)
        for file, items in items_by_file.items():
            self.mirror.fill(file)
            super().read_data(replace(plan, items=items), planner).wait()
            self.mirror.drop(file)
        done: Future[None] = Future()
        done.set_result(None)
        return done
