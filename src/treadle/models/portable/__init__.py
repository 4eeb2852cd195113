"""Modelling files for the architectures that transformers lacks. A model folder carries a copy of its own.

They are written for transformers' `trust_remote_code=True`. treadle never imports them, and they never import treadle.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from treadle.storage.files import read_json, write_json


def add_modelling_file(folder: Path, family: str, task: str, labels: Sequence[str] = ()) -> None:
    """Copy the file for the folder's model_type, and name its classes in config.json.

    `family` begins the classes' names, and `task` ends that of the one with a head, as in "ForCausalLM".
    """
    config = read_json(folder / "config.json")
    module = f"modeling_{config['model_type']}"
    shutil.copyfile(Path(__file__).with_name(f"{module}.py"), folder / f"{module}.py")
    auto_map = {
        "AutoConfig": f"{module}.{family}Config",
        "AutoModel": f"{module}.{family}Model",
        f"AutoModel{task}": f"{module}.{family}{task}",
    }
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    write_json(folder / "config.json", config | {"architectures": [family + task], "auto_map": auto_map})
