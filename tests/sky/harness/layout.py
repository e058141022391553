"""What is being tested, and where things are: on the host, and as a machine sees them."""

import os
from pathlib import Path

BINARY = Path(os.environ["HEADLET"])
WHEEL = Path(os.environ["HEADLET_WHEEL"]) if os.environ["HEADLET_WHEEL"] else None
PLUGIN_SOURCE = Path(__file__).parents[3] / "python/headlet"
PAYLOAD = Path(__file__).parent / "payload"
SCRATCH = Path(os.environ["HEADLET_SKY_SCRATCH"])

# On a machine.
USER = "sky"
UID = 1000
HOME = Path("/home") / USER
RUNTIME = HOME / "skypilot-runtime"
HEADLET = HOME / "bin/headlet"
