"""What a repository holds after a push, with a stand-in for the Hub's client that filters as the real one does."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from treadle.errors import InputError, TreadleError
from treadle.storage.pushing import CARD_MARK, push

ONE_FILE = {"config.json", "model.safetensors"}
SHARDS = {"config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"}
ADAPTER = {"adapter_config.json", "adapter_base.json", "adapter_model.safetensors"}
USERS_OWN = {"LICENSE", "onnx/model.safetensors", "onnx/config.json", "probe.safetensors"}


@pytest.fixture
def repository(monkeypatch):
    files = set(USERS_OWN)

    class Client:
        def create_repo(self, name, **_):
            return SimpleNamespace(repo_id=name)

        def upload_folder(self, folder_path, delete_patterns=None, **_):
            if delete_patterns:
                files.difference_update(list(filter_repo_objects(files, allow_patterns=delete_patterns)))
            files.update(file.name for file in folder_path.iterdir())

    monkeypatch.setattr(huggingface_hub, "HfApi", Client)
    return files


def model_folder(folder, names):
    folder.mkdir()
    for name in names:
        (folder / name).write_text(json.dumps({"base_model_name_or_path": "someone/base"}))
    return folder


def test_a_push_leaves_nothing_of_an_earlier_model_and_all_of_the_users_files(repository, tmp_path):
    for number, names in enumerate([ONE_FILE, SHARDS, ONE_FILE, ADAPTER, SHARDS]):
        push(model_folder(tmp_path / str(number), names), "someone/model")
        assert repository == names | USERS_OWN


def test_an_adapter_is_not_pushed_over_its_base(repository, tmp_path):
    repository |= ONE_FILE
    with pytest.raises(InputError, match="built on"):
        push(model_folder(tmp_path / "adapter", ADAPTER), "someone/base")
    assert repository == ONE_FILE | USERS_OWN


@pytest.mark.parametrize(("there", "replaced"), [(None, True), (f"{CARD_MARK}\nOld.", True), ("My own words.", False)])
def test_only_a_card_that_treadle_wrote_is_replaced(repository, there, replaced, tmp_path, monkeypatch):
    (tmp_path / "there.md").write_text(there or "")
    monkeypatch.setattr(huggingface_hub.HfApi, "file_exists", lambda *_: there is not None, raising=False)
    monkeypatch.setattr(huggingface_hub.HfApi, "hf_hub_download", lambda *_: tmp_path / "there.md", raising=False)
    push(model_folder(tmp_path / "model", ONE_FILE), "someone/model", card=f"{CARD_MARK}\nNew.")
    assert ("README.md" in repository) == replaced


def test_a_refusal_passes_on_the_hubs_own_reason(repository, tmp_path, monkeypatch):
    def refuse(*_, **__):
        error = OSError("403 Forbidden")
        error.server_message = "Private repository storage limit reached"
        error.response = SimpleNamespace(status_code=403)
        raise error

    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", refuse)
    with pytest.raises(TreadleError, match="storage limit reached") as raised:
        push(model_folder(tmp_path / "model", ONE_FILE), "someone/model")
    assert "login" not in str(raised.value)
