"""The kuberefit program with its timers shortened, so that tests need not wait them out."""

import sys

from kuberefit.agent import trigger
from kuberefit.cli import main

trigger.LAST_RETRY_SECONDS = 0.5

if sys.argv[1] == "operator":
    from kuberefit_operator import certificate, core, lookups, patcher, reconciler, server, watches

    watches.WATCH_SECONDS = 2
    watches.PROBE_SECONDS = 2
    watches.BACKOFFS = (0.2, 0.5)
    server.DRAIN_SECONDS = 0
    certificate.POLL_SECONDS = 1
    lookups.REFUSED_SECONDS = 1
    patcher.SETTLE /= 4
    reconciler.RESYNC_SECONDS = 1.5
    reconciler.LAST_RETRY_SECONDS = 0.5
    reconciler.TICK_SECONDS = 0.1
    core.REASON_SECONDS = 0.3
    core.DETAIL_SECONDS = 0.5

main()
