"""Reads that the holder answers, over TCP or between two GPUs over NCCL."""
