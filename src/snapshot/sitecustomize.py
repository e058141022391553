"""Has Python import a job's code from its snapshot, wherever an editable install or a path names the original.

headlet puts this folder first on the job's PYTHONPATH, so any interpreter runs this file as it starts, after its `.pth`
files. Beside it, `sources` pairs each directory that was copied with its copy.
"""

import os
import sys
from importlib.machinery import PathFinder

HERE = os.path.dirname(os.path.abspath(__file__))
SNAPSHOT = os.path.dirname(HERE)


def read_copies() -> "list[tuple[str, str]]":
    with open(os.path.join(HERE, "sources"), "rb") as file:
        names = os.fsdecode(file.read()).split("\0")
    copies = [(source, os.path.join(SNAPSHOT, copy)) for source, copy in zip(names[::2], names[1::2])]
    # The task's own directory comes first, since another task's may hold it.
    return sorted(copies, key=lambda pair: not is_within(os.environ.get("PWD", ""), pair[1]))


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def is_installed(path: str) -> bool:
    """The interpreter's own files are used where they are, since the copy may hold only some of them."""
    is_standard = is_within(path, os.path.realpath(os.path.dirname(os.__file__)))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def in_copy(path: str) -> str:
    """The path's copy, or the path itself if it has none."""
    if not os.path.isabs(path):
        return path
    real = os.path.realpath(path)
    for source, copy in COPIES:
        if is_within(real, source) and not is_installed(real):
            place = copy + real[len(source) :]
            # setuptools names a module without its suffix.
            if os.path.exists(place) or os.path.exists(place + ".py"):
                return place
    return path


def with_copies(paths: "list[str]") -> "list[str]":
    """Each original stays behind its copy, for what the snapshot left out."""
    return list(dict.fromkeys(each for path in paths for each in (in_copy(path), path)))


def linked_roots(entry: str) -> "list[str]":
    """A strict editable install is a tree of links. These are the folders that its packages really lie in."""
    if not os.path.basename(entry).startswith("__editable__.") or not os.path.isdir(entry):
        return []
    roots = []
    for name in os.listdir(entry):
        link = name if name.endswith(".py") else os.path.join(name, "__init__.py")
        real = os.path.realpath(os.path.join(entry, link))
        if os.path.islink(os.path.join(entry, link)) and real.endswith(os.sep + link):
            roots.append(real[: -len(link) - 1])
    return [root for root in roots if in_copy(root) != root]


def redirect_tables(holder: object) -> None:
    """An editable install's finder has a table from each name to its path, or to several."""
    for name, table in list(getattr(holder, "__dict__", {}).items()):
        if isinstance(table, dict) and not name.startswith("__"):
            for key, value in table.items():
                if isinstance(value, str):
                    table[key] = in_copy(value)
                elif isinstance(value, list) and all(isinstance(each, str) for each in value):
                    table[key] = with_copies(value)


def redirect() -> None:
    sys.path[:] = with_copies([path for entry in sys.path for path in (*linked_roots(entry), entry)])
    for name, module in list(sys.modules.items()):
        if "editable" in name:
            redirect_tables(module)
    for finder in sys.meta_path:
        if "editable" in getattr(finder, "__module__", ""):
            redirect_tables(finder)


def run_the_hidden_one() -> None:
    """Python imports one `sitecustomize`, and the user or the system may have their own."""
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


COPIES = read_copies()
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
redirect()
try:
    run_the_hidden_one()
finally:
    # That may have added paths, as it does in the snapshot of a snapshot.
    redirect()
