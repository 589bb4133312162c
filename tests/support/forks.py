"""Processes that fork from one which has done the slow imports."""

import multiprocessing
import os
from multiprocessing import forkserver

FORKS = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Python has one fork server for a process, which imports only as it starts. So if that has
    other modules, it is let go, and ends with its last child.
    """
    server = forkserver._forkserver
    if server._forkserver_pid and server._preload_modules != list(modules):
        os.close(server._forkserver_alive_fd)
        server._forkserver_pid = None
    FORKS.set_forkserver_preload(list(modules))
