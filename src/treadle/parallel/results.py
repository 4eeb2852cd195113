"""How the ranks that --ranks starts hand the result of a command, such as `check`, back to their launcher."""

import os
import tempfile
from pathlib import Path
from typing import Any

from treadle.parallel import launch
from treadle.settings.run import Settings
from treadle.storage.files import read_json, write_json

_RESULT_FILE = "TREADLE_RESULT_FILE"


def launch_for_result(settings: Settings, *command: str) -> Any:
    """Run `treadle COMMAND...` on new ranks, and return what the first of them gave to `hand_back`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "result.json"
        os.environ[_RESULT_FILE] = str(file)
        try:
            launch.launch(settings, *command)
        finally:
            del os.environ[_RESULT_FILE]
        if not file.exists():  # the ranks ended with no error and no result, so on a signal
            raise KeyboardInterrupt
        return read_json(file)["result"]


def hand_back(result: Any) -> None:
    """Every rank may call it. It does nothing unless a launcher is waiting."""
    if _RESULT_FILE in os.environ and _is_first_rank():
        write_json(Path(os.environ[_RESULT_FILE]), {"result": result})


def prints_result() -> bool:
    """False in a process whose result another one prints."""
    return _is_first_rank() and _RESULT_FILE not in os.environ


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"  # the ranks may have left their group already
