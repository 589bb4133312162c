"""One rank of vLLM that only loads checkpoints, in the dtype that verl serves."""

from tests.real_engines.engine_rank import digests
from tests.real_engines.ranks import serve
from tests.real_engines.vllm_rank import VllmRank


class Cold(VllmRank):
    def load(self, folder):
        return digests(self.build(folder, "auto", dtype="bfloat16"))


if __name__ == "__main__":
    serve(Cold)
