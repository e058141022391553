"""Takes the place of Ray's command line on a node, and only notes how it was called."""

import sys
from pathlib import Path

with (Path.home() / "journal").open("a") as journal:
    print("ray", *sys.argv[1:], file=journal)
