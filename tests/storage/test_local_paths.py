"""A model that is built on another: the base is known by content, and its path is not published."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support import assert_identical, refused, run, tiny_runs, weights


@pytest.fixture(params=["lora", "writer"])
def project(request, tmp_path):
    folder = tiny_runs.prepare(tmp_path / "project")
    run("train", *tiny_runs.words(request.param, folder, 1), "--out", folder / "run")
    return folder


def with_path(folder, path):
    return [file.name for file in folder.rglob("*") if file.is_file() and bytes(path) in file.read_bytes()]


def test_the_base_may_move_with_it_but_not_change(project):
    before = weights(project / "run")
    moved = project.rename(project.with_name("moved"))
    assert_identical(weights(moved / "run"), before)

    tensors = load_file(moved / "base" / "model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, moved / "base" / "model.safetensors")
    assert "was trained" in refused("export", moved / "run", "--out", moved / "exported")


def test_what_is_exported_or_pushed_holds_nothing_else_of_this_machine(project, tmp_path, monkeypatch):
    class Hub:
        def create_repo(self, name, **_):
            return type("Repository", (), {"repo_id": name})

        def upload_folder(self, folder_path, **_):
            shutil.copytree(folder_path, project / "downloaded")

    monkeypatch.setattr("huggingface_hub.HfApi", Hub)
    is_writer = (project / "run" / "model" / "writer.json").exists()
    for name in (".env", "notes.json"):
        (project / "base" / name).write_text(json.dumps({"key": str(tmp_path)}))
    run("export", project / "run", "--out", project / "alone", *(["--bundle"] if is_writer else []))
    assert with_path(project / "alone", tmp_path) == [] and weights(project / "alone")

    words = ("export", project / "run", "--out", project / "unmerged", "--no-merge")
    run(*words)
    shutil.copy(project / "base" / "notes.json", project / "unmerged")
    run(*words, "--push-to", "me/loom")
    assert with_path(project / "downloaded", tmp_path) == []
    assert_identical(weights(project / "downloaded"), weights(project / "run"))
    assert with_path(project / "unmerged", tmp_path) == ["notes.json"]
    assert_identical(weights(project / "unmerged"), weights(project / "run"))
    run("export", project / "run", "--out", tmp_path / "far" / "away", "--no-merge")
    assert with_path(tmp_path / "far", tmp_path) == []
    assert_identical(weights(tmp_path / "far" / "away"), weights(project / "run"))
