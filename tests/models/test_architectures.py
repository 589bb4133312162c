"""Each transformers class whose checkpoints have other names loads as `from_pretrained` does.

`make test` takes a few of them, and `make test-architectures` all.
"""

import os
import random

import pytest

from tests.models import architectures
from tests.models.rig import install, published, pushed
from tests.trainers.whole import assert_same

# These stack, transpose, split and rename their tensors.
KINDS = [
    "MixtralForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "NomicBertModel",
    "LlavaForConditionalGeneration",
]


def cases():
    names = architectures.names()
    if not os.environ.get("KUBEREFIT_TEST_ALL_ARCHITECTURES"):
        names = KINDS + random.Random(0).sample([n for n in names if n.endswith("CausalLM")], 4)
    return names


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_and_a_trainer_each_arrive_exactly(tmp_path, subtests):
    names, unbuilt = cases(), []
    for name in names:
        if (build := architectures.small(name)) is None:
            unbuilt.append(name)
            continue
        with subtests.test(name):
            trainer = build(0)
            trainer.save_pretrained(tmp_path)
            cold = type(trainer).from_pretrained(tmp_path)
            for source, expected in ((pushed(tmp_path), cold), (published(trainer), trainer)):
                install(engine := build(1), *source)
                assert_same(engine.state_dict(), expected.state_dict())
    print(f"\n{len(names) - len(unbuilt)} classes were refitted. These were not built: {unbuilt}")
    assert len(unbuilt) <= len(names) // 5
