"""Say what is missing before anything is installed: check_platform.py TORCH

It must itself run on any Python 3, so it uses no newer syntax.
"""

import os
import platform
import sys

PINNED = "torch==2.13.0"


def numbers(version):
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def problem(torch):
    """Why this Python cannot install treadle, or None. The limits of a torch of the user's choice are left to pip."""
    python = numbers(platform.python_version())
    another_python = "Name another, as in: make demo PYTHON=python3.12"
    if sys.prefix == os.path.abspath(".venv"):
        another_python = ".venv was made with it, so remove that folder. " + another_python
    if python < (3, 11):
        return "treadle needs Python 3.11 or later, and this is " + platform.python_version() + ". " + another_python
    is_mac = platform.system() == "Darwin"
    if is_mac and platform.machine() != "arm64":
        return "PyTorch has no build for Intel Macs. On Apple silicon, use an arm64 Python, not one under Rosetta."
    if torch != PINNED:
        return None
    if python >= (3, 15):
        return PINNED + " needs Python 3.11 to 3.14, and this is " + platform.python_version() + ". " + another_python
    if is_mac and numbers(platform.mac_ver()[0]) < (14,):
        return PINNED + " needs macOS 14 or later. Upgrade it, or try: make demo TORCH=torch==2.11.0"
    library, version = platform.libc_ver()
    if platform.system() == "Linux" and (library != "glibc" or numbers(version) < (2, 28)):
        return PINNED + " needs a Linux with glibc 2.28 or later, such as Ubuntu 20.04. Use a container of one."
    return None


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1]))
