"""The kuberefit program with its timers shortened, so that tests need not wait them out."""

import sys

from kuberefit.agent import trigger
from kuberefit.cli import main

trigger.LAST_RETRY_SECONDS = 0.5

if sys.argv[1] == "operator":
    from kuberefit_operator import core, reconciler, server

    server.WATCH_SECONDS = 2
    reconciler.RESYNC_SECONDS = 1.5
    reconciler.LAST_RETRY_SECONDS = 0.5
    reconciler.TICK_SECONDS = 0.1
    core.REASON_SECONDS = 0.3
    core.DETAIL_SECONDS = 0.5

main()
