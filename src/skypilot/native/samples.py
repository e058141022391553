"""Prints, as JSON, the installed release and the programs that it generates for job 1: with a setup, and without."""

from __future__ import annotations

import json

import sky
from sky.backends import cloud_vm_ray_backend


def generate(setup: str | None) -> str:
    # Older releases keep the generator in the backend, and name its steps otherwise.
    code = getattr(cloud_vm_ray_backend, "task_codegen", cloud_vm_ray_backend).RayCodeGen()
    code.add_prologue(1)
    if hasattr(code, "add_setup"):
        code.add_setup(1, {"CPU": 1}, ["127.0.0.1"], {}, "~/logs", setup)
        code.add_task(1, "true", None, {"CPU": 1}, "~/logs", {})
    else:
        code.add_gang_scheduling_placement_group_and_setup(1, {"CPU": 1}, ["127.0.0.1"], {}, setup, "~/logs/setup.log")
        code.add_ray_task("true", None, {"CPU": 1}, "~/logs", {})
    code.add_epilogue()
    return str(code.build())


print(json.dumps([sky.__version__, [generate(None), generate("true")]]))
