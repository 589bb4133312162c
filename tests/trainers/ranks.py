"""Four processes in one gloo group, which run the functions that a test sends them."""

import contextlib
import datetime
import pickle
import traceback
import warnings

import torch.distributed as dist

from tests.support.forks import FORKS, preload

WORLD = 4
TIMEOUT = 200


def _serve(rank, store, pipe):
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    while True:
        try:
            function, arguments = pipe.recv()
            answer = None, function(*arguments)
        except EOFError:
            return
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = error, None
        # Plain pickle copies tensors, where the pipe's own would share their memory.
        pipe.send_bytes(pickle.dumps(answer))


class Ranks:
    def __init__(self, pipes):
        self._pipes = pipes

    def call(self, function, *arguments, only=range(WORLD)):
        for rank in only:
            self._pipes[rank].send_bytes(pickle.dumps((function, arguments)))
        answers = []
        for rank in only:
            assert self._pipes[rank].poll(TIMEOUT), f"rank {rank} hangs"
            answers.append(pickle.loads(self._pipes[rank].recv_bytes()))
        for error, _ in answers:
            if error:
                raise error
        return [result for _, result in answers]


@contextlib.contextmanager
def started(store):
    preload("tests.trainers.adapters", "tests.trainers.megatron")
    ours, theirs = zip(*(FORKS.Pipe() for _ in range(WORLD)), strict=True)
    processes = [FORKS.Process(target=_serve, args=(n, store, theirs[n])) for n in range(WORLD)]
    for process in processes:
        process.start()
    try:
        yield Ranks(ours)
    finally:
        for process in processes:
            process.kill()
            process.join()
