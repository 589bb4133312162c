"""An extension of vLLM's workers."""

import hashlib

import torch


class Digests:
    def digests(self):
        parameters = self.model_runner.get_model().named_parameters()
        return {
            name: hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy()).hexdigest()
            for name, tensor in parameters
        }
