"""Runs SkyPilot's `python -u -c` snippets in forks of a process that has imported SkyPilot already.

Installed as `_headlet_warm.py`. Four processes take part:

    caller      the Python that SkyPilot started. It passes signals on, and ends as the runner does
    server      imports SkyPilot, and forks a monitor for each caller
    monitor     tells the caller how the runner ended, and kills the runner if the caller goes. It outlives the server
    runner      runs the snippet

The caller sends a request, the runner answers READY, and the caller hands over its descriptors. Until then nothing has
run, and the caller is free to run the snippet itself. From then on it never does.
"""

from __future__ import annotations

import array
import atexit
import contextlib
import fcntl
import gc
import io
import marshal
import os
import re
import select
import signal
import socket
import struct
import sys
import time

TYPE_CHECKING = False  # Importing `typing` would slow every caller.
if TYPE_CHECKING:
    from typing import Any, NoReturn

IDLE_SECONDS = 600
# Each holds over 100 MiB. Further kinds of caller run cold.
MOST_SERVERS = 3
IMPORT_SECONDS = 60
# After an import that failed or cannot be forked, callers run cold for this long, and so do not import twice.
COLD_SECONDS = 60

READY, ENDED = b"R", b"E"
REPLY = struct.Struct("=ci")
LENGTH = struct.Struct("=I")
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Only comments and imports may come before SkyPilot's, since anything else might change what its import does.
SNIPPET = re.compile(r'(?:\s|#.*\n|"""[^"]*"""|(?:from|import) [\w., ]+[;\n])*?(?:from|import) sky\b')
# Variables that Python or C reads where `import_noting_variables` cannot see, and those that differ between SkyPilot's
# callers, who would otherwise keep replacing each other's server.
KEYED = re.compile(r"SKY|PYTHON|LANG|LC_|LD_|GRPC_|SSL_|TZ|HOME$|.*_(?i:proxy)$")
# What SkyPilot's import reads, and what it makes if it is missing.
CONFIG_FILES = ("~/.sky/config.yaml", ".sky.yaml")
CONFIG_VARIABLES = ("SKYPILOT_CONFIG", "SKYPILOT_GLOBAL_CONFIG", "SKYPILOT_PROJECT_CONFIG")
MADE_FILES = (".sky/user_hash", ".sky/locks", ".sky/serve")


def contents(path: str) -> bytes | int | None:
    """A file's bytes, or why it has none."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read()
    except OSError as error:
        return error.errno


def stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def peer_of(connection: socket.socket) -> int:
    """The pid at the other end, which must be this user's."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        raise PermissionError
    return int(pid)


def end_as(code: int) -> NoReturn:
    """Exits, or dies of a signal if the code is negative."""
    try:
        if code < 0:
            if code != -signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
    finally:
        os._exit(code & 0xFF if code >= 0 else 128 - code)


# The caller


def offer(folder: str, code: str, arguments: list[str]) -> None:
    """Returns, or raises, only if the snippet has not run."""
    if not SNIPPET.match(code):
        return
    for descriptor in range(3):
        os.fstat(descriptor)
    umask = os.umask(0)
    os.umask(umask)
    request = marshal.dumps(
        {
            "code": code,
            "argv": ["-c", *arguments],
            "environment": dict(os.environ),
            "cwd": os.getcwd(),
            "umask": umask,
            "ignored": [int(number) for number in FORWARDED if signal.getsignal(number) == signal.SIG_IGN],
        }
    )
    # Importing gRPC starts no thread, so it can be forked. Only those who need it pay for it.
    module = "sky.skylet.services" if re.search(r"sky\.skylet(\.| import .*)services", code) else "sky"
    name = server_name(module)
    # A server that is out of date or on its way out hangs up, and the second try starts another.
    for _ in range(2):
        with contextlib.suppress(ConnectionError), connect(folder, name, module) as connection:
            peer_of(connection)
            connection.sendall(LENGTH.pack(len(request)) + request)
            kind, runner = REPLY.unpack(receive(connection, REPLY.size))
            if kind == READY:
                hand_over(connection, runner)


def server_name(module: str) -> str:
    """Callers share a server if they agree on all that a fork inherits and cannot be handed."""
    import hashlib

    key = (
        module,
        sys.executable,
        contents(__file__),
        os.getcwd(),
        os.uname().nodename,
        sorted(item for item in os.environ.items() if KEYED.match(item[0])),
        (os.getegid(), sorted(os.getgroups()), os.nice(0), sorted(os.sched_getaffinity(0))),
        contents("/proc/self/limits"),
        [os.path.realpath(f"/proc/self/ns/{kind}").rpartition("/")[2] for kind in ("mnt", "net", "pid")],
    )
    return "warm-" + hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def dial(path: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(IMPORT_SECONDS)
    try:
        connection.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def connect(folder: str, name: str, module: str) -> socket.socket:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # A socket's path has 108 bytes, and a home may be longer.
        short = f"/proc/self/fd/{descriptor}"
        if connection := dial(f"{short}/{name}.sock"):
            return connection
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if connection := dial(f"{short}/{name}.sock"):
            return connection
        if count_servers(short) >= MOST_SERVERS or os.path.exists(f"{short}/{name}.cold"):
            raise BlockingIOError
        os.fchmod(descriptor, 0o700)
        # It listens before the server exists, so that all callers wait for the one import.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{short}/{name}.sock")
            listener.listen(socket.SOMAXCONN)
            start_server(listener, f"{folder}/{name}", module)
        if connection := dial(f"{short}/{name}.sock"):
            return connection
        raise BlockingIOError
    finally:
        os.close(descriptor)


def count_servers(folder: str) -> int:
    """Also clears away what dead ones left."""
    count = 0
    for entry in os.listdir(folder):
        base, suffix = os.path.splitext(f"{folder}/{entry}")
        if not entry.startswith("warm-"):
            continue
        if suffix == ".cold" and abs(time.time() - os.path.getmtime(base + suffix)) > COLD_SECONDS:
            remove(base + suffix)
        elif suffix == ".sock" and (connection := dial(base + suffix)):
            connection.close()
            count += 1
        elif suffix == ".sock":
            remove(f"{base}.pid")
            remove(base + suffix)
    return count


def start_server(listener: socket.socket, base: str, module: str) -> None:
    import subprocess

    subprocess.run(
        [sys.executable, "-u", "-c", "__import__('_headlet_warm').serve()", str(listener.fileno()), base, module],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,
        timeout=IMPORT_SECONDS,
    )


def hand_over(connection: socket.socket, runner: int) -> NoReturn:
    def forward(number: int, _: object = None) -> None:
        with contextlib.suppress(OSError):
            os.killpg(runner, number)

    connection.settimeout(None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    try:
        connection.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", range(3)))])
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    code = -signal.SIGKILL
    try:
        for number in FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _, code = REPLY.unpack(receive(connection, REPLY.size))
    except OSError:
        # The monitor was killed.
        forward(signal.SIGKILL)
    finally:
        end_as(code)


# The server


def import_noting_variables(module: str) -> set[str]:
    names = set()
    plain: Any = type(os.environ)

    def look_up(self: Any, name: str) -> Any:
        names.add(name)
        return plain.__getitem__(self, name)

    def items(self: Any) -> Any:
        # A search through all of them, as for proxies, does not depend on each.
        return {name: plain.__getitem__(self, name) for name in self}.items()

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": look_up, "items": items})
    try:
        __import__(module)
    finally:
        os.environ.__class__ = plain
    return names


def inputs() -> list[object]:
    configs = [*CONFIG_FILES, *(os.environ[name] for name in CONFIG_VARIABLES if name in os.environ)]
    packages = set(os.listdir(os.path.dirname(__file__))) - {"__pycache__"}
    return [packages, contents(__file__), *map(contents, configs)]


class Import:
    """Imports SkyPilot, and keeps what that depended on and what it did."""

    def __init__(self, module: str) -> None:
        import tempfile
        import threading

        before = dict(os.environ)
        self.inputs = inputs()
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            os.dup2(stdout.fileno(), 1)
            os.dup2(stderr.fileno(), 2)
            descriptors = len(os.listdir("/proc/self/fd"))
            names = import_noting_variables(module)
            gc.collect()
            if threading.active_count() > 1 or len(os.listdir("/proc/self/fd")) > descriptors:
                raise RuntimeError("a fork would lose a thread, or share a connection")
        # Each runner looks for it again, under its own variables.
        tempfile.tempdir = None
        self.printed = {number: os.pread(number, os.fstat(number).st_size, 0) for number in (1, 2)}
        self.variables_read = {name: before.get(name) for name in names}
        self.variables_set = dict(os.environ.items() - before.items())
        self.sources = [
            source
            for name, each in list(sys.modules.items())
            if name.partition(".")[0] == "sky" and (source := vars(each).get("__file__"))
        ]
        self.outcome = self.files()

    def files(self) -> list[object]:
        roots = {"~", os.environ.get("SKY_RUNTIME_DIR", "~")}
        return [*map(stamp, self.sources), *(contents(f"{root}/{name}") for root in roots for name in MADE_FILES)]

    def print_again(self) -> None:
        for descriptor, text in self.printed.items():
            with contextlib.suppress(OSError):
                while text:
                    text = text[os.write(descriptor, text) :]

    def is_current(self) -> bool:
        return inputs() == self.inputs and self.files() == self.outcome

    def suits(self, environment: dict[str, str]) -> bool:
        return all(environment.get(name) == value for name, value in self.variables_read.items())


def serve() -> NoReturn:
    # Out of the caller's tree, which SkyPilot or headlet may kill whole.
    if os.fork():
        os._exit(0)
    descriptor, base, module = sys.argv[1:]
    del sys.argv[1:]
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    address = stamp(f"{base}.sock")
    pid = f"{os.getpid()}\n".encode()

    def retire(*_: object) -> NoReturn:
        # While it still listens, so that the files cannot be a successor's.
        if contents(f"{base}.pid") == pid:
            remove(f"{base}.pid")
        if stamp(f"{base}.sock") == address:
            remove(f"{base}.sock")
        os._exit(0)

    try:
        signal.signal(signal.SIGTERM, retire)
        with open(f"{base}.pid", "wb") as file:
            file.write(pid)
        idle_seconds = float(os.environ.get("HEADLET_WARM_SECONDS", IDLE_SECONDS))
        try:
            imported = Import(module)
        except BaseException:
            open(f"{base}.cold", "wb").close()
            raise
        # A collection in a runner would otherwise copy every page.
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        last_call = time.monotonic()
        while True:
            waiting = select.select([listener], [], [], 0.5)[0]
            if address is None or stamp(f"{base}.sock") != address:
                break
            if not waiting:
                if time.monotonic() - last_call > idle_seconds or not imported.is_current():
                    break
                continue
            with listener.accept()[0] as connection:
                if not (request := read_request(connection)):
                    continue
                if not (imported.is_current() and imported.suits(request["environment"])):
                    retire()
                last_call = time.monotonic()
                if not os.fork():
                    monitor(listener, connection, request, imported)
    finally:
        retire()


def read_request(connection: socket.socket) -> dict[str, Any] | None:
    try:
        connection.settimeout(5)
        caller = peer_of(connection)
        (length,) = LENGTH.unpack(receive(connection, LENGTH.size))
        request = marshal.loads(receive(connection, length))
        connection.settimeout(None)
    except OSError:
        return None
    return {**request, "caller": caller}


# The monitor


def monitor(listener: socket.socket, connection: socket.socket, request: dict[str, Any], imported: Import) -> NoReturn:
    try:
        listener.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (runner := os.fork()):
            become_caller(connection, request, imported)
            end_as(run(request["code"], imported))
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        events.register(woken, select.POLLIN)
        events.register(connection, select.POLLHUP)
        while not (ended := os.waitpid(runner, os.WNOHANG))[0]:
            if connection.fileno() in dict(events.poll()):
                os.killpg(runner, signal.SIGKILL)
                os.waitpid(runner, 0)
                os._exit(0)
            os.read(woken, 256)
        connection.sendall(REPLY.pack(ENDED, os.waitstatus_to_exitcode(ended[1])))
    finally:
        os._exit(1)


# The runner


def become_caller(connection: socket.socket, request: dict[str, Any], imported: Import) -> None:
    os.setpgid(0, 0)
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update({**request["environment"], **imported.variables_set})
    sys.argv[:] = request["argv"]
    for number in FORWARDED:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in request["ignored"] else usual)

    def parent_of_caller() -> int:
        status = contents(f"/proc/{request['caller']}/stat")
        return int(status.rpartition(b")")[2].split()[1]) if isinstance(status, bytes) else 1

    # SkyPilot's log followers give up when their parent changes.
    true_parent = os.getppid
    os.getppid = parent_of_caller
    os.register_at_fork(after_in_child=lambda: setattr(os, "getppid", true_parent))

    with connection:
        connection.sendall(REPLY.pack(READY, os.getpid()))
        _, [(_, _, rights)], _, _ = connection.recvmsg(1, socket.CMSG_SPACE(12))
    for target, descriptor in enumerate(array.array("i", rights)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    # In place, since logging's handlers hold these objects, which remember what kind of file they had.
    for target, stream in enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__)):
        assert stream
        raw = io.FileIO(target, "w" if target else "r", closefd=False)
        raw.name = stream.name
        buffer: Any = raw if target else io.BufferedReader(raw)
        io.TextIOWrapper.__init__(stream, buffer, stream.encoding, stream.errors, "\n", write_through=True)


def run(code: str, imported: Import) -> int:
    """What `python -c` does, short of taking every module apart at the end, which is slower than most snippets."""
    import linecache
    import threading

    if sys.version_info >= (3, 13):
        linecache.cache["<string>"] = (len(code), None, code.splitlines(keepends=True), "<string>")
    namespace = vars(sys.modules["__main__"])
    status = 0
    try:
        compiled = compile(code, "<string>", "exec", dont_inherit=True)
        imported.print_again()
        exec(compiled, namespace)
    except SystemExit as request:
        if isinstance(request.code, int):
            status = request.code & 0xFF
        elif request.code is not None:
            print(request.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Closes, and so flushes, the files that the snippet left open.
    while namespace:
        namespace.popitem()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    return status
