"""The ten common set-ups, on the real vLLM and SGLang, with the back ends of an H100 and a B200."""
