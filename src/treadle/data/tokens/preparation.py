"""Tokenizing files into one store, on all cores and across kills.

Each chunk of the files becomes a store of its own, in a work folder beside the output. The first chunk's store is also
the result: the others are appended to it in order, and then deleted. So the result depends on neither the number of
processes nor the kills.
"""

import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.data.read.records import READER_VERSION, ReadOptions, Record, nothing_read, records_of_files
from treadle.data.read.sources import cache_key, total_bytes
from treadle.data.read.tally import Tally
from treadle.data.tokens.chunks import Chunk, Part, chunks_of
from treadle.data.tokens.encode import TextEncoder
from treadle.data.tokens.resumable import PROGRESS, resuming_store, saved_progress
from treadle.data.tokens.special_text import counting_specials
from treadle.data.tokens.store_writer import FORMAT_VERSION, StoreWriter
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.tokens.workers import map_on_cores
from treadle.errors import InputError, notice
from treadle.storage.files import PARTIAL, remove
from treadle.storage.fingerprints import digest

SAVE_SECONDS = 2.0
REPORT_SECONDS = 60.0


@dataclass(frozen=True)
class Encoding:
    """How records become documents: here, text or ids for a decoder. It is sent to each worker."""

    tokenizer: Tokenizer | None
    options: ReadOptions
    max_tokens: int | None = None
    takes_masks: bool = True

    @property
    def key(self) -> str:
        """A hash of all that decides the result, apart from the files."""
        tokenizer = (self.tokenizer.fingerprint, self.tokenizer.config) if self.tokenizer else None
        fields = vars(self) | {"tokenizer": tokenizer}
        return digest(FORMAT_VERSION, READER_VERSION, type(self).__name__, fields)

    def pieces(self, records: Iterable[Record]) -> Iterator[Any]:
        """The units of progress. Passing over them must be much quicker than writing them."""
        return TextEncoder(self.tokenizer, self.options).pieces(records)

    def write(self, pieces: Iterable[Any], writer: StoreWriter) -> Iterator[int]:
        """After each batch, yields the number of pieces in it."""
        for batch in TextEncoder(self.tokenizer, self.options).batches(pieces):
            for ids, ends_document, record in batch:
                if "trained" in record.fields and not self.takes_masks:
                    raise InputError(
                        f"{record.place} has a loss mask, which an HDF5 file cannot hold. Make --out a folder."
                    )
                writer.add_document_ids(ids, record)
                if ends_document:
                    writer.end_document()
                    if self.is_enough(writer):
                        return
            yield len(batch)

    def is_enough(self, writer: StoreWriter) -> bool:
        return self.max_tokens is not None and writer.token_count >= self.max_tokens


class Preparation:
    def __init__(self, encoding: Encoding, files: Sequence[str], out: Path, part: Part | None = None) -> None:
        self.encoding = encoding
        self.files = list(files)
        self.is_part = part is not None
        self.work = work_folder(out)
        sizes = [total_bytes([file]) for file in files]
        if encoding.max_tokens is None:
            self.chunks = chunks_of(sizes, part or Part())
        else:  # where it stops is not known ahead
            self.chunks = [Chunk(range(len(files)), sum(sizes))]

        encoding_key = encoding.key
        self.folders = []
        for chunk in self.chunks:
            content = cache_key([files[number] for number in chunk.files])
            self.folders.append(self.work / digest(encoding_key, chunk, content)[:32])
        self._keys = list(itertools.accumulate((folder.name for folder in self.folders), digest))
        """For each chunk, a hash of the result once that chunk has been joined."""
        self.key = self._keys[-1]
        names = [os.path.basename(file).partition("?")[0] for file in files]
        self.whole_key = digest(encoding_key, names, sizes)
        """Equal for the parts of one preparation. By names and sizes, as no machine should read all the files."""

    def run(self) -> tuple[Path, dict[str, Any]]:
        """The folder of the store's files, and its manifest. Hold the output's lock, and delete `work` afterwards."""
        try:
            manifest = self._tokenize_and_join()
        except (InputError, KeyboardInterrupt):
            if any(self.work.glob(f"*/{PROGRESS}")):
                notice(f"The work so far is kept in {self.work}, and the same command goes on from it.")
            else:
                remove(self.work)
            raise
        tally = Tally.from_json(manifest["reading"], self.files)
        if not manifest["tokens"] and not self.is_part:
            remove(self.work)
            if not tally.read:
                raise nothing_read(tally, self.encoding.options)
            raise InputError(f"{self.files[0]}: the text gives no tokens. Check the file and the tokenizer.")
        tally.report()
        return self.folders[0], manifest

    def _tokenize_and_join(self) -> dict[str, Any]:
        joined = self._keep_usable_work()
        jobs = list(zip(self.chunks, self.folders, strict=True))[joined:]
        sizes = [chunk.size for chunk, _ in jobs]
        reported = time.monotonic()
        with map_on_cores(_ChunkWriter(self.encoding, self.files), jobs, sizes) as finished:
            for number, _ in enumerate(finished, joined):
                tokens = self._join(number)
                if time.monotonic() - reported > REPORT_SECONDS:
                    files = f"{self.chunks[number].files.stop:,} of {len(self.files):,}"
                    notice(f"Tokenized up to file {files}: {tokens:,} tokens.", "progress")
                    reported = time.monotonic()
        manifest = saved_progress(self.folders[0])
        del manifest["done"], manifest["joined"]
        return manifest

    def _keep_usable_work(self) -> int:
        """Deletes earlier work that is of no use. Returns the number of chunks that the result already holds."""
        progress = saved_progress(self.folders[0])
        joined = 0
        if progress.get("joined") in self._keys:
            joined = self._keys.index(progress["joined"]) + 1
        elif "joined" in progress:  # a file has changed since
            remove(self.folders[0])
        useful = {self.folders[0], *self.folders[joined:]}
        for folder in set(self.work.glob("*")) - useful:
            remove(folder)
        tokens = sum(saved_progress(folder).get("tokens", 0) for folder in useful)
        if tokens:
            notice(f"Going on from the {tokens:,} tokens that an earlier start left in {self.work}.")
        return joined

    def _join(self, number: int) -> int:
        """Returns the number of tokens in the result so far."""
        with resuming_store(self.folders[0], self.files, range(0), self.encoding.tokenizer) as writer:
            writer.tally = Tally.from_json(writer.progress["reading"], self.files)
            if number > 0:
                writer.append_store(self.folders[number])
            writer.save(done=True, joined=self._keys[number])
        if number > 0:
            remove(self.folders[number])
        return writer.token_count


def work_folder(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f".{out.name}.work{PARTIAL}")


@dataclass(frozen=True)
class _ChunkWriter:
    encoding: Encoding
    files: Sequence[str]

    def __call__(self, job: tuple[Chunk, Path]) -> None:
        """What an earlier start wrote is read again, which restores the tally, but it is not tokenized again."""
        chunk, folder = job
        with resuming_store(folder, self.files, chunk.files, self.encoding.tokenizer) as writer:
            if writer.progress.get("done"):
                return
            start, stop = self._bounds(chunk)
            position = writer.progress.get("pieces", start)
            pieces = itertools.islice(self._pieces(chunk, writer.tally), position, stop)
            saved = time.monotonic()
            for count in self.encoding.write(pieces, writer):
                position += count
                if time.monotonic() - saved >= SAVE_SECONDS:
                    writer.save(pieces=position)
                    saved = time.monotonic()
            writer.save(done=True)

    def _bounds(self, chunk: Chunk) -> tuple[int, int | None]:
        """Which pieces of its files belong to the chunk. A file that parts share is read once more, to count them."""
        if chunk.is_whole:
            return 0, None
        count = sum(1 for _ in self._pieces(chunk, Tally(self.files)))
        stop = None if chunk.stop == 1 else math.floor(chunk.stop * count)
        return math.floor(chunk.start * count), stop

    def _pieces(self, chunk: Chunk, tally: Tally) -> Iterator[Any]:
        records = records_of_files(chunk.files, self.encoding.options, tally)
        return self.encoding.pieces(counting_specials(records, self.encoding.tokenizer, tally))
