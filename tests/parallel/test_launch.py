from torch.distributed.launcher.api import LaunchConfig

from treadle.parallel import launch
from treadle.settings.run import Settings


def test_a_torchrun_that_cannot_wait_for_a_save_is_named_at_the_start(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(LaunchConfig, "shutdown_timeout", None, raising=False)
    launch._check_torchrun(Settings())
    assert capsys.readouterr().err == ""
    monkeypatch.delattr(LaunchConfig, "shutdown_timeout")  # as in torch 2.11
    launch._check_torchrun(Settings())
    assert "30 seconds after a signal" in capsys.readouterr().err
