"""What every machine starts from: a home folder, and a layer over the pinned environment that makes it the runtime."""

import contextlib
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from harness.layout import BINARY, HEADLET, HOME, PAYLOAD, PLUGIN_SOURCE, RUNTIME, SCRATCH, UID, WHEEL

ENVIRONMENT = Path(sys.prefix)
SITE_PACKAGES = Path(sysconfig.get_path("purelib")).relative_to(ENVIRONMENT)

RUNTIME_LAYER = SCRATCH / "image/runtime"
HOME_LAYER = SCRATCH / "image/home"


def build() -> None:
    with _editable_runtime() as runtime:
        _patch_ray(runtime)
        _add_plugin(runtime)
        _add_cloud(runtime / SITE_PACKAGES)
        _relocate(runtime)
    _furnish_home()
    subprocess.run(["chown", "-hR", f"{UID}:{UID}", RUNTIME_LAYER, HOME_LAYER], check=True)


@contextlib.contextmanager
def _editable_runtime() -> Iterator[Path]:
    """Edits land in the layer, so the environment stays as other suites expect it."""
    merged, work = SCRATCH / "image/merged", SCRATCH / "image/work"
    for folder in (RUNTIME_LAYER, merged, work):
        folder.mkdir(parents=True)
    layers = f"lowerdir={ENVIRONMENT},upperdir={RUNTIME_LAYER},workdir={work}"
    subprocess.run(["mount", "-t", "overlay", "-o", layers, "image", merged], check=True)
    try:
        yield merged
    finally:
        subprocess.run(["umount", merged], check=True)


def _python(runtime: Path, *arguments: str | Path) -> None:
    done = subprocess.run([runtime / "bin/python", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _patch_ray(runtime: Path) -> None:
    """A stock template does this at each launch."""
    patcher = runtime / SITE_PACKAGES / "sky/skylet/ray_patches/apply_patches.py"
    _python(runtime, patcher, f"--ray-version={importlib.metadata.version('ray')}")
    _python(runtime, "-c", "import ray.scripts.scripts, ray._private.log_monitor")  # Compiles the patched files.


def _add_plugin(runtime: Path) -> None:
    if WHEEL:
        _python(runtime, "-m", "pip", "install", "--no-index", "--no-deps", WHEEL)
    else:
        shutil.copytree(PLUGIN_SOURCE, runtime / SITE_PACKAGES / PLUGIN_SOURCE.name)


def _add_cloud(site_packages: Path) -> None:
    shutil.copytree(PAYLOAD / "local_cloud", site_packages / "local_cloud")
    # Not a server plugin, since skylet and autostop load none. The name puts it before headlet's hook.
    (site_packages / "00_local_cloud.pth").write_text("import local_cloud\n")


def _relocate(runtime: Path) -> None:
    old, new = bytes(ENVIRONMENT), bytes(RUNTIME)
    for script in (runtime / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            content = script.read_bytes()
            if old in content and b"\0" not in content:
                script.write_bytes(content.replace(old, new))


def _furnish_home() -> None:
    shutil.copytree(PAYLOAD / "catalogs", HOME_LAYER / ".sky/catalogs/v8")
    for folder in (".local/bin", ".ssh", "bin", RUNTIME.name):
        (HOME_LAYER / folder).mkdir(parents=True)
    (HOME_LAYER / ".bashrc").touch()
    # Controllers install their dependencies with it, and the runtime has them all.
    (HOME_LAYER / ".local/bin/uv").symlink_to("/bin/true")
    # The plugin uploads it to each head, and a debug build's symbols are most of its size.
    subprocess.run(["strip", "-o", HOME_LAYER / HEADLET.relative_to(HOME), BINARY], check=True)
