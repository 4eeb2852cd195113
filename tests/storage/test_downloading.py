"""Which files of a repository are fetched, with a stand-in for the Hub that filters as the real client does."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from upath import UPath

from treadle.storage import hub

from support import assert_identical, run, tiny_runs, weights
from support.chat import write_decoder, write_dialogues

COMMITS = {None: "a" * 40, "v1": "b" * 40}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """By revision, the folder that the repository someone/model holds."""
    folders = {revision: tmp_path / "remote" / commit for revision, commit in COMMITS.items()}

    def download(name, revision=None, allow_patterns=None, ignore_patterns=None):
        assert name == "someone/model"
        commit = COMMITS.get(revision, revision)
        source, snapshot = tmp_path / "remote" / commit, tmp_path / "snapshots" / commit
        names = [file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file()]
        for file in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, snapshot / file)
        return str(snapshot)

    def download_file(name, file, revision=None):
        path = Path(download(name, revision, [file])) / file
        if not path.exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    yield folders
    hub._download.cache_clear()


def test_the_shards_that_an_index_names_are_fetched_and_no_other_weights(remote):
    folder = write_decoder(remote[None])
    wanted = weights(folder)
    shard = (folder / "model.safetensors").rename(folder / "pytorch_model-00001-of-00001.safetensors")
    weight_map = dict.fromkeys(load_file(shard), shard.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.copy(shard, folder / "consolidated.safetensors")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("")
    assert_identical(weights("someone/model"), wanted)
    fetched = hub.locate("someone/model", weights=True)
    assert (fetched / "additional_chat_templates" / "tool_use.jinja").exists()
    assert not (fetched / "consolidated.safetensors").exists()


def test_a_mirror_whose_api_names_another_commit_gives_the_one_that_it_serves(remote, monkeypatch):
    write_decoder(remote[None])
    download = huggingface_hub.snapshot_download

    def through_stale_api(name, revision, **options):
        return download(name, revision or "c" * 40, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", through_stale_api)
    assert_identical(weights("someone/model"), weights(remote[None]))


def test_a_bundled_writer_opens_by_name(remote, tmp_path):
    project = tiny_runs.prepare(tmp_path / "project")
    run("train", *tiny_runs.words("writer", project, 1), "--out", project / "run")
    run("export", project / "run", "--out", remote[None], "--bundle")
    assert_identical(weights("someone/model"), weights(remote[None]))


def test_a_revision_is_used_and_recorded(remote, tmp_path):
    write_decoder(remote[None])
    write_decoder(remote["v1"], seed=1)
    (remote["v1"] / "README.md").write_text("---\nlicense: mit\n---\n")
    assert_identical(weights("someone/model@v1"), weights(remote["v1"]))
    how = ("--data", write_dialogues(tmp_path, 9), "--steps", 1, "--sample-replies", 0, "--adapter.rank", 2)
    run("train", "chat", "--init", "someone/model@v1", *how, "--out", tmp_path / "run")
    recorded = json.loads((tmp_path / "run" / "record.json").read_text())["hub_model"]
    assert recorded == {"name": "someone/model", "commit": COMMITS["v1"], "license": "mit"}
    adapter = json.loads((tmp_path / "run" / "model" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("someone/model", "v1")
    run("export", tmp_path / "run", "--out", tmp_path / "merged")
    metadata = huggingface_hub.metadata_load(tmp_path / "merged" / "README.md")
    assert (metadata["base_model"], metadata["license"]) == ("someone/model", "mit")


def test_a_model_folder_opens_from_a_hub_url_and_from_a_bucket(remote):
    assert_identical(weights(write_decoder(remote[None])), weights("hf://someone/model"))
    for seed in (1, 2):  # the second replaces the first, which is in the cache by then
        folder = write_decoder(remote["v1"], seed=seed)
        for file in folder.iterdir():
            UPath("memory://models/tiny", file.name).write_bytes(file.read_bytes())
        assert_identical(weights("memory://models/tiny"), weights(folder))
