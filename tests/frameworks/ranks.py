"""Two trainer ranks in a framework's own environment."""

import os
import subprocess
import tempfile
from multiprocessing.connection import Pipe

from tests.real_engines.ranks import ENVIRONMENT, Ranks

# So few that a policy learns from a handful of samples, which are slow on a CPU.
VOCABULARY = 17
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "NO_PROXY": "127.0.0.1",
}


class TrainerRanks(Ranks):
    def __init__(self, interpreter, module, folder):
        self._pipes, self._processes = [], []
        store = f"file://{tempfile.mkdtemp(dir=folder)}/store"
        for rank in range(2):
            ours, theirs = Pipe()
            command = [interpreter, "-m", f"{__package__}.{module}", theirs.fileno(), rank, 2]
            self._pipes.append(ours)
            self._processes.append(
                subprocess.Popen(
                    [*map(str, command), store],
                    env=os.environ | ENVIRONMENT | OFFLINE,
                    pass_fds=[theirs.fileno()],
                )
            )
            theirs.close()


class Failing:
    """For a rank's class, since `Ranks` raises only the first rank's error."""

    def error_of(self, method, *args, **kwargs):
        try:
            getattr(self, method)(*args, **kwargs)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""
