"""Remembers an engine's transformers config from before it builds the model.

Many of the engines' models rewrite their config as they are built. They would do the same to the
trainer's, so it is the config as given that has to match.
"""

import copy
import weakref

# By the id of the engine's own config, which cannot be hashed.
_GIVEN: dict[int, object] = {}


def remember(config: object) -> None:
    if id(config) not in _GIVEN:
        _GIVEN[id(config)] = copy.deepcopy(config)
        weakref.finalize(config, _GIVEN.pop, id(config))


def as_given(config: object) -> object:
    return _GIVEN.get(id(config), config)
