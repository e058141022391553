"""AutostopService. No setting here is short enough to fire."""

import json
import pickle
import time

import psutil

from harness.routes import BACKEND
from harness.runtime import NEW
from skylet.compared.transcript import attempt


def stored(node, key):
    rows = node.sql("SELECT value FROM config WHERE key = ?", key, database="skylet_config.db")
    return rows[0]["value"] if rows else None


def settings(node, see):
    def set_autostop(case, **fields):
        before = time.time()
        reply = attempt(node.client.set_autostop, **{"idle_minutes": 30, "backend": BACKEND, **fields})
        see(case, reply)
        setting = vars(pickle.loads(stored(node, "autostop_config")))
        see(f"{case}: hook in the setting", (setting.pop("hook", None), setting.pop("hook_timeout", None)))
        see(f"{case}: setting", setting)
        see(f"{case}: hooks", json.loads(stored(node, "lifecycle_hooks") or "[]"))
        see(f"{case}: clock restarted", float(stored(node, "autostop_last_active_time")) >= before)

    set_autostop("defaults")
    for wait_for in (1, 2, 3):
        set_autostop(f"wait_for {wait_for}", wait_for=wait_for, idle_minutes=100_000 * wait_for, down=wait_for == 2)
    see("unknown wait_for", attempt(node.client.set_autostop, idle_minutes=5, backend=BACKEND, wait_for=9))
    see("the setting after that", vars(pickle.loads(stored(node, "autostop_config"))))
    set_autostop("odd backend", backend="it's \\ 世界\n")
    set_autostop("off", idle_minutes=-1, backend="")
    if NEW:
        hooks = [{"run": "echo 'é'\n", "events": ["EVENT_DOWN", "EVENT_STOP"], "timeout": 5}, {"run": "true"}]
        set_autostop("hooks", hooks=hooks)
        set_autostop("hooks left out")
        set_autostop("cleared and given", hooks=hooks, clear_hooks=True)
        set_autostop("legacy hook", hook="echo 'é'\n")
        set_autostop("legacy hook for down", hook="true", hook_timeout=9, down=True)
        set_autostop("legacy hook and hooks", hook="false", hooks=hooks)

    see("not stopping", node.client.is_autostopping())
    indicator = "INSERT OR REPLACE INTO config VALUES ('autostop_indicator', ?)"
    node.sql(indicator, str(psutil.boot_time() - 1000), database="skylet_config.db")
    see("stopping before the last boot", node.client.is_autostopping())
    node.python("from sky.skylet import autostop_lib; autostop_lib.set_autostopping_started()")
    see("stopping", node.client.is_autostopping())
    set_autostop("off while stopping", idle_minutes=-1)
    see("still stopping", node.client.is_autostopping())


SCENARIOS = [settings]
