"""Safetensors checkpoints as transformers and PEFT save them. Nothing here needs torch."""
