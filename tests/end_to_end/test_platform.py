"""`make` says what a machine lacks before it installs anything."""

import platform
import runpy
import subprocess

import pytest

from support import TESTS

ROOT = TESTS.parent
USUAL = {
    "python_version": "3.12.1",
    "system": "Linux",
    "machine": "arm64",
    "mac_ver": ("14.2",),
    "libc_ver": ("glibc", "2.35"),
}


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ({}, None),
        ({"system": "Darwin"}, None),
        ({"python_version": "3.9.6"}, "3.11 or later"),
        ({"python_version": "3.15.0"}, "3.11 to 3.14"),
        ({"system": "Darwin", "machine": "x86_64"}, "Intel"),
        ({"system": "Darwin", "mac_ver": ("13.6.1",)}, "macOS 14"),
        ({"libc_ver": ("glibc", "2.17")}, "glibc 2.28"),
    ],
)
def test_the_platform_is_checked(machine, said, monkeypatch):
    script = runpy.run_path(str(ROOT / "scripts/check_platform.py"))
    for name, answer in (USUAL | machine).items():
        monkeypatch.setattr(platform, name, lambda answer=answer: answer)
    problem = script["problem"](script["PINNED"])
    assert problem is None if said is None else said in problem


def test_a_refused_python_leaves_no_environment(tmp_path):
    done = subprocess.run(["make", "-f", ROOT / "Makefile", ".venv/.torch", "PYTHON=false"], cwd=tmp_path)
    assert done.returncode != 0
    assert not (tmp_path / ".venv").exists()
