"""What a trainer rank holds, as boxes of the checkpoint's tensors."""
