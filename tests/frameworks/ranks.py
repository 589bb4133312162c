"""Trainer ranks in a framework's own environment."""

import tempfile

from tests.real_engines.ranks import Ranks

# So few that a policy learns from a handful of samples, which are slow on a CPU.
VOCABULARY = 17
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "NO_PROXY": "127.0.0.1",
}


class TrainerRanks(Ranks):
    def __init__(self, interpreter, module, folder, size=2):
        own = tempfile.mkdtemp(dir=folder)
        super().__init__(interpreter, f"{__package__}.{module}", size, own, **OFFLINE)


class Failing:
    """For a rank's class, since `Ranks` raises only the first rank's error."""

    def error_of(self, method, *args, **kwargs):
        try:
            getattr(self, method)(*args, **kwargs)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""
