"""Prints where SkyPilot is, and the constants that its scripts begin with, without the seconds of a full import."""

import contextlib
import importlib
import importlib.util
import json
import sys
import sysconfig
from typing import Any

NAMES = ["SKY_REMOTE_WORKDIR", "DEACTIVATE_SKY_REMOTE_PYTHON_ENV", "ACTIVATE_SKY_USER_ENV"]

spec: Any = importlib.util.find_spec("sky")
# A package that has not been run still finds its modules.
package: Any = importlib.util.module_from_spec(spec)
package.__version__ = "0"
sys.modules["sky"] = package
constants = {}
with contextlib.suppress(Exception):
    module = importlib.import_module("sky.skylet.constants")
    constants = {name: getattr(module, name) for name in NAMES if hasattr(module, name)}
print(json.dumps([spec.submodule_search_locations[0], sysconfig.get_path("purelib"), constants]))
