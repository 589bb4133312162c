"""vLLM's offline LLM class, as an RL framework drives it: no server and no dev mode."""

from vllm import LLM, SamplingParams

from tests.real_engines.ranks import serve


class Offline:
    def __init__(self, rank, size, store):
        self.llm = None

    def start(self, folder):
        self.llm = LLM(
            folder,
            load_format="dummy",
            weight_transfer_config={"backend": "kuberefit"},
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=512,
            max_num_seqs=4,
            kv_cache_memory_bytes=1 << 25,
            distributed_executor_backend="uni",
            worker_cls="tests.real_engines.vllm_kernels.Worker",
            compilation_config={"custom_ops": ["none"]},
        )

    def install(self, version):
        self.llm.start_weight_update()
        self.llm.update_weights({"update_info": {"version": version}})
        self.llm.finish_weight_update()

    def generate(self, prompt, length):
        sampling = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
        (answer,) = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        return list(answer.outputs[0].token_ids)


if __name__ == "__main__":
    serve(Offline)
