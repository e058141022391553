"""What is being tested, and where."""

import os
import sys
import sysconfig
from pathlib import Path

from sky.skylet import constants

SKYLET_VERSION: str = constants.SKYLET_VERSION
NEW = int(SKYLET_VERSION) >= 42
NIGHTLY = int(SKYLET_VERSION) >= 43
PORT: int = constants.SKYLET_GRPC_PORT

HEADLET = os.environ["HEADLET"]
PYTHON = sys.executable
SITE = Path(sysconfig.get_path("purelib"))
PAYLOAD = Path(__file__).parent / "payload"
SCRATCH = Path(os.environ["HEADLET_INTEROP_SCRATCH"])

# Nodes take turns at one path, so that a Ray head can outlive them and still share their home, as on a real machine.
HOME = SCRATCH / "home"
