"""One round of skylet's events for a controller. Each runs whatever became of the one before."""

import sys
import traceback

from sky.skylet import events

failed = False
for event in (events.ManagedJobEvent(), events.ServiceUpdateEvent(pool=False), events.ServiceUpdateEvent(pool=True)):
    try:
        event._run()
    except Exception:
        traceback.print_exc()
        failed = True
sys.exit(failed)
