"""Runs record absolute paths. Stored samples hold a placeholder instead, which a test fills in with its own folder."""

import hashlib
import json

PLACEHOLDER = "/FOLDER"


def relocate(folder, old, new):
    """Make the runs under `folder` what they would be had they been written in `new`, not in `old`."""
    changed = set()
    for file in [*folder.rglob("*.json"), *folder.rglob("*.toml")]:
        content = file.read_bytes()
        if old.encode() in content:
            file.write_bytes(content.replace(old.encode(), new.encode()))
            changed.add(file)

    for file in folder.rglob("manifest.json"):
        manifest = json.loads(file.read_text())
        for name in manifest["files"]:
            if file.parent / name in changed:
                manifest["files"][name] = hashlib.sha256((file.parent / name).read_bytes()).hexdigest()
        file.write_text(json.dumps(manifest, indent=2) + "\n")
