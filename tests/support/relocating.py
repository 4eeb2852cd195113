"""Runs record absolute paths. Stored samples hold a placeholder instead, which a test fills in with its own folder."""

import hashlib

PLACEHOLDER = "/FOLDER"
_TEXT_SUFFIXES = (".json", ".toml", ".txt", ".md")
_LISTS_OF_HASHES = ("manifest.json", ".treadle-files.json")


def relocate(folder, old, new):
    """Make the runs under `folder` what they would be had they been written in `new`, not in `old`."""
    files = [file for file in folder.rglob("*") if file.suffix in _TEXT_SUFFIXES]
    new_hashes = {}
    for file in files:
        before = file.read_bytes()
        if old.encode() in before:
            after = before.replace(old.encode(), new.encode())
            file.write_bytes(after)
            new_hashes[hashlib.sha256(before).hexdigest()] = hashlib.sha256(after).hexdigest()

    for file in files:
        if file.name in _LISTS_OF_HASHES:
            text = file.read_text()
            for old_hash, new_hash in new_hashes.items():
                text = text.replace(old_hash, new_hash)
            file.write_text(text)
