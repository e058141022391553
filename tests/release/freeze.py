"""Writes what the last release leaves at a power cut to tests/fixtures. Start it with `run --freeze`.

The archive has the homes of the suite's users. In `personal`, Alice has an agent of her own; in `shared`, root's serves
her and Bob. Each has `answers.json`, which is what the release said of it.
"""

import json
import tarfile
from typing import Any

import history
from harness import FROZEN, LAB, RELEASES, Shell, cut_power, empty_lab, version


def make_personal() -> dict[str, Any]:
    headlet = Shell(release, env=history.BEFORE_THE_CUT | history.BUCKETS)
    history.add_later_features(headlet)
    history.add_first_features(headlet)
    return history.read(headlet)


def without_reserve(file: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if file.name.endswith("/reserve") else file


release = version(RELEASES[-1])
release.install_package()
with tarfile.open(FROZEN, "w:xz") as archive:
    for name, make in [("personal", make_personal), ("shared", lambda: history.make_shared(release))]:
        with empty_lab():
            (LAB / "answers.json").write_text(json.dumps(make()))
            cut_power()
            archive.add(LAB, name, filter=without_reserve)
