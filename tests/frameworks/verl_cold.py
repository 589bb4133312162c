"""One rank of an engine that only loads checkpoints, in the dtype that verl serves."""

import os

from tests.real_engines.engine_rank import digests
from tests.real_engines.ranks import serve

if os.environ["KUBEREFIT_TEST_ROLLOUT"] == "vllm":
    from tests.real_engines.vllm_rank import VllmRank as Rank
else:
    from tests.real_engines.sglang_rank import SglangRank as Rank


class Cold(Rank):
    def load(self, folder):
        return digests(self.build(folder, "auto", dtype="bfloat16"))


if __name__ == "__main__":
    serve(Cold)
