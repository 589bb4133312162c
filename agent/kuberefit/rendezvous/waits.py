"""Calls of wait(). All ranks of a run ask the same question, so they share its evaluations."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse


class Question:
    """`over` is set while waiting longer would not change the answer."""

    def __init__(self, evaluate: Callable[[], WaitResponse]) -> None:
        self._evaluate, self.over = evaluate, asyncio.Event()
        self.reconsider()

    def reconsider(self) -> None:
        self.answer = self._evaluate()
        if self.answer.reached or self.answer.failure.reason:
            self.over.set()
        else:
            self.over.clear()


class Waits:
    """Keeps each question for as long as a caller holds it."""

    def __init__(self) -> None:
        self._questions: WeakValueDictionary[tuple[object, ...], Question] = WeakValueDictionary()

    def ask(self, weights: WeightSet, request: WaitRequest) -> Question:
        # A publisher's run never changes. The newest run, or the last of a name, may.
        own = observe.run_meant(weights, request) if request.publisher and not request.run else ""

        def evaluate() -> WaitResponse:
            return observe.progress(weights, request, own or observe.run_meant(weights, request))

        about = weights.name, request.run, "" if request.run else own or request.publisher
        name = *about, request.version, request.state, request.min_replicas
        return self._questions.get(name) or self._questions.setdefault(name, Question(evaluate))

    def reconsider(self) -> None:
        for question in list(self._questions.values()):
            question.reconsider()

    def interrupt(self) -> None:
        for question in list(self._questions.values()):
            question.over.set()
