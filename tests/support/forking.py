"""Real processes that start in milliseconds: forked from a server that has imported torch once.

Several are ranks, with the environment that torchrun gives them.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["treadle.api", "treadle.cli.train", "torch.distributed.checkpoint", "torch._dynamo"])
POLL_SECONDS = 0.005


class Processes:
    def __init__(self, function, *arguments, ranks=1):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        # Served from here, as by torchrun. A port that was only seen to be free could be taken meanwhile.
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._store.port, "WORLD_SIZE": ranks}
        shared["TORCHELASTIC_USE_AGENT_STORE"] = True
        self.members = []
        for rank in range(ranks):
            place = {key: str(value) for key, value in (shared | {"RANK": rank}).items() if ranks > 1}
            setup = (dict(os.environ) | place, self._log.name, function, arguments)
            self.members.append(CONTEXT.Process(target=_main, args=setup, daemon=True))
            self.members[-1].start()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def running(self):
        return all(member.is_alive() for member in self.members)

    def send(self, number):
        for member in self.members:
            if member.is_alive():
                os.kill(member.pid, number)

    def wait_for(self, condition, timeout=300):
        """Or until one has ended. Returns the condition."""
        assert _poll(lambda: not self.running() or condition(), timeout), self.output
        return condition()

    def wait(self, timeout=300):
        """The exit statuses. A hang ends in a kill, and so in -9."""
        _poll(lambda: not any(member.is_alive() for member in self.members), timeout)
        for member in self.members:
            member.kill()
            member.join()
        return [member.exitcode for member in self.members]

    def succeed(self):
        assert not any(self.wait()), self.output
        return self.output


def _poll(condition, timeout):
    """Whether it came to hold. The timeout is counted in polls, so it does not run while this process is suspended."""
    for _ in range(int(timeout / POLL_SECONDS)):
        if condition():
            return True
        time.sleep(POLL_SECONDS)
    return False


def command(*words):
    from treadle import cli

    cli.main([str(word) for word in words])


def join():
    """For a function that works with ranks and is not a command."""
    from treadle.parallel import launch
    from treadle.settings.run import Settings

    launch.join(Settings())


def _main(environment, log, function, arguments):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    function(*arguments)
    sys.stdout.flush()
