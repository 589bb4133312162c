"""The plugins for stock inference engines: a folder for each engine, and what they share.

Importing the folder `vllm` loads the code of vLLM's workers. So what runs in its server or its
engine core lies beside that folder, in the modules `vllm_*` and `middleware`.
"""
