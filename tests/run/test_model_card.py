"""The README.md of an export."""

import huggingface_hub
import pytest

from support import logged, run, summary
from support.chat import write_decoder, write_dialogues


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-project")
    data = write_dialogues(folder, 20).rename(folder / "private-chats.jsonl")
    how = ("--steps", 2, "--eval-every", 1, "--save-every", 1, "--keep-last", 2, "--sample-replies", 0)
    base = write_decoder(folder / "private-base")
    run("train", "chat", "--init", base, "--data", data, *how, "--adapter.rank", 2, "--out", folder / "run")
    return folder / "run"


def card(model, out, *flags):
    run("export", model, "--out", out, *flags)
    return (out / "README.md").read_text()


def test_it_has_the_settings_and_the_figures_of_the_exported_step_and_no_local_name(trained, tmp_path):
    text = card(trained, tmp_path / "merged")
    assert f"`{round(summary(trained)['eval']['loss'], 4)}`" in text and "| adapter.rank | `2` |" in text
    assert "from a local model" in text and "private" not in text
    assert huggingface_hub.metadata_load(tmp_path / "merged" / "README.md")["library_name"] == "transformers"

    text = card(trained / "checkpoints" / "step-1", tmp_path / "earlier", "--no-merge")
    assert f"`{round(logged(trained, 'eval/loss')[1], 4)}`" in text and "after step 1." in text
    assert huggingface_hub.metadata_load(tmp_path / "earlier" / "README.md")["library_name"] == "peft"


def test_a_card_that_the_user_has_edited_stays(trained, tmp_path):
    edited = card(trained, tmp_path / "merged") + "It orders wool.\n"
    (tmp_path / "merged" / "README.md").write_text(edited)
    assert card(trained, tmp_path / "merged") == card(trained, tmp_path / "merged") == edited
