"""Each format from shards on a GPU that cut its blocks and its packed words."""

import pytest

from kuberefit import Publisher, Receiver, Rendezvous
from kuberefit.trainer.formats import quantized
from tests.trainers.formats import FORMATS, RULES, assert_same_bits, engine_for, weights_for
from tests.trainers.whole import rows


@pytest.mark.parametrize("snapshot", [True, "device"])
@pytest.mark.parametrize("name", RULES)
def test_the_bits_are_those_that_a_cpu_makes_of_the_whole(device, name, snapshot):
    engine, held = engine_for(quantized(weights_for(name), FORMATS[name])), {}
    with Rendezvous() as rendezvous:
        options = {"quantize": FORMATS[name], "snapshot": snapshot}
        with (
            Publisher(held, rendezvous=rendezvous.address, **options) as publisher,
            Receiver(engine, rendezvous=rendezvous.address) as receiver,
        ):
            for version in (1, 2):
                weights = weights_for(name, seed=version)
                for key, weight in weights.items():
                    held[key] = [rows(weight.to(device), n, 7, 1 % weight.ndim) for n in range(7)]
                publisher.publish(version)
                receiver.update(version, 60)
                assert_same_bits(engine.state_dict(), quantized(weights, FORMATS[name]))
