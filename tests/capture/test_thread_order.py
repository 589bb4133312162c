"""A loader's threads may write in another order than they did when it was captured."""

from concurrent.futures import ThreadPoolExecutor

import torch

from kuberefit.inference.capture import capture
from tests.capture.rig import catalog_of, model_of


def test_a_copy_that_was_overwritten_on_a_thread_still_gets_its_values():
    """SGLang's experts load the equal `weight_shape` of gate and of up into one place."""
    model, shape = model_of(shape=(2,)), torch.tensor([256.0, 512.0])

    def loader(order):
        def load(weights):
            with ThreadPoolExecutor(1) as pool:
                for _, tensor in order(list(weights)):
                    pool.submit(model.shape.data.copy_, tensor).result()

        return load

    recipe = capture(model, loader(iter), catalog_of({"gate": shape, "up": shape}))
    recipe.replay(lambda name, box, into: into.copy_(shape), loader(reversed))
    assert model.shape.equal(shape)
