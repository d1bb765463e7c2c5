"""Makes a rank's own `python script.py` import ahead, and then wait for its attempt.

Python runs this file before it opens the script. So `__main__`, `sys.path`, tracebacks and the
exit code need no imitation: when this returns, Python goes on as it would have anyway.
It must never return before the attempt has begun. It runs on Python 3.8 and later.
"""

from __future__ import annotations

import array
import importlib
import json
import os
import select
import signal
import site
import socket
import sys
import time
from collections import deque
from typing import Any, Iterator, NoReturn  # noqa: UP035

from trainit_imports import STANDARD_LIBRARY, Import, Script, plan, top

ORDER, SOCKET = "__TRAINIT_PRELOAD", "__TRAINIT_PRELOAD_FD"
# Where these change, a module that has looked at all variables may have kept one.
OF_THE_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TRAINIT_RESUME_FROM")
ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/neuron", "/dev/accel")
# Preloaded ranks start together. One that calls before rank 0 has opened PyTorch's store waits
# 0.25 to 0.75 s for its next try.
HEAD_START_SECONDS = 0.05


def raw(text: str) -> bytes:
    """trainit sends each byte as one character, since arguments need not be UTF-8."""
    return text.encode("latin-1")


def is_called_by_library() -> bool:
    """Whether the standard library reads the variables for itself, as it does for proxies."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    path: str = frame.f_code.co_filename
    return path.startswith(STANDARD_LIBRARY) and "-packages/" not in path


class Reads:
    """Notes which variables are read by name, and during which import."""

    def __init__(self) -> None:
        self.by_whom: dict[str, str] = {}
        self.current = ""
        # A copy of all variables, as for a subprocess, reads each in turn.
        self.in_turn: deque[Any] = deque()
        kind: Any = type(os.environ)
        self.kind = kind
        self.get, self.iterate = self.kind.__getitem__, self.kind.__iter__

        def get(environ: Any, name: Any) -> Any:
            if self.in_turn and self.in_turn[0] == name:
                self.in_turn.popleft()
                if not self.in_turn and not is_called_by_library():
                    for each in OF_THE_RANK:
                        self.by_whom.setdefault(each, self.current)
            else:
                self.in_turn.clear()
                self.by_whom.setdefault(os.fsdecode(name), self.current)
            return self.get(environ, name)

        def iterate(environ: Any) -> Iterator[Any]:
            self.in_turn = deque(self.iterate(environ))
            return iter(list(self.in_turn))

        self.kind.__getitem__, self.kind.__iter__ = get, iterate

    def end(self) -> None:
        self.kind.__getitem__, self.kind.__iter__ = self.get, self.iterate


class MpiGuard:
    """Importing `mpi4py.MPI` starts MPI, which would make this rank a job of its own."""

    is_tripped = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "mpi4py.MPI":
            self.is_tripped = True
            raise ImportError("it starts MPI")


def open_accelerator() -> str | None:
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []:
        link = f"/proc/self/fd/{name}"
        if os.path.islink(link) and os.readlink(link).startswith(ACCELERATORS):
            return os.readlink(link)
    return None


def stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


class Standby:
    def __init__(self) -> None:
        self.first_env = dict(os.environ)
        self.order = json.loads(os.environ.pop(ORDER))
        self.socket = socket.socket(fileno=int(os.environ.pop(SOCKET)))
        self.socket.set_inheritable(False)
        self.argv = [raw(word) for word in self.order["argv"]]
        self.script = Script(os.fsdecode(self.argv[self.order["target"]]), self.order["is_module"])
        # What the imports print belongs in the log of the rank that this becomes.
        self.printed = [open(raw(path), "w+b") for path in self.order["printed"]]  # noqa: SIM115
        for number, file in enumerate(self.printed, 1):
            os.dup2(file.fileno(), number)
        self.wanted: list[Import] = []
        self.stamps: dict[str, tuple[int, int, int] | None] = {}
        self.reads: dict[str, str] = {}

    def tell(self, **news: str) -> None:
        self.socket.sendall(json.dumps(news).encode() + b"\n")

    def is_called(self, wait: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(wait * 1000))

    def import_ahead(self) -> None:
        # Staging may still bring the script.
        while not self.script.sources() and self.order["auto"] and not self.is_called(0.05):
            importlib.invalidate_caches()
        began, before, guard = time.time_ns(), dict(os.environ), MpiGuard()
        self.wanted, notes = plan(self.script, self.order)
        for note in notes:
            self.tell(say=note)
        folder, reads = self.script.folder(), Reads()
        sys.path.insert(0, folder)
        sys.meta_path.insert(0, guard)
        main = vars(sys.modules["__main__"])
        if not self.script.is_module:
            main["__file__"] = os.path.join(os.getcwd(), self.script.target)
        for module, names, _ in self.wanted:
            reads.current, obstacle = module, None
            try:
                __import__(module, fromlist=names)
            except (Exception, SystemExit) as error:
                obstacle = f"importing it fails with {type(error).__name__}: {error}"
            if guard.is_tripped:
                obstacle = "importing it starts MPI"
            elif device := open_accelerator():
                obstacle = f"importing it opens {device}"
            if obstacle:
                self.start_over(module, obstacle)
        main.pop("__file__", None)
        sys.meta_path.remove(guard)
        sys.path.remove(folder)
        reads.end()
        written = {name for name, _ in set(before.items()) ^ set(os.environ.items())}
        self.reads = {**dict.fromkeys(written, "a module"), **reads.by_whom}
        ended = time.time_ns()
        for loaded in list(sys.modules.values()):
            # An attribute that a lazy module lacks would be imported.
            path = (
                object.__getattribute__(loaded, "__dict__").get("__file__")
                if is_module(loaded)
                else None
            )
            if isinstance(path, str):
                found = stamp(path)
                self.stamps[path] = (0, 0, 0) if found and began <= found[2] <= ended else found
        # trainit shows what is left in them, as the last words of an import that killed Python.
        for printed in self.order["printed"]:
            os.unlink(raw(printed))
        self.tell(ready=", ".join(dict.fromkeys(top(it.module) for it in self.wanted)))

    def start_over(self, module: str, obstacle: str) -> NoReturn:
        """An import cannot be undone, so this process becomes a new one that leaves it out."""
        self.tell(say=f"`{module}` is left to the script: {obstacle.splitlines()[0]}", skip=module)
        self.order["skip"].append(module)
        self.socket.set_inheritable(True)
        os.execvpe(self.argv[0], self.argv, {**self.first_env, ORDER: json.dumps(self.order)})

    def wait_for_attempt(self) -> dict[str, Any]:
        """Takes over the rank's output. The socket closes if there will be no attempt."""
        streams = array.array("i")
        _, ancillary, _, _ = self.socket.recvmsg(1, socket.CMSG_SPACE(2 * streams.itemsize))
        streams.frombytes(ancillary[0][2])
        with self.socket.makefile("rb") as lines:
            attempt: dict[str, Any] = json.loads(lines.readline())
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for number, received in enumerate(streams, 1):
            os.dup2(received, number)
            os.close(received)
        return attempt

    def staleness(self, changed: list[str]) -> str | None:
        """How the imports differ from what they would be now, if they do."""
        for name in changed:
            if name in self.reads:
                return f"{name} was read when `{self.reads[name]}` was imported, and has changed"
        for name, loaded in list(sys.modules.items()):
            values = list(vars(loaded).values()) if type(loaded) is type(sys) else []
            if changed and any(type(it) is dict and "TRAINIT_ATTEMPT" in it for it in values):
                return f"`{name}` has kept a copy of the variables"
        for path, before in self.stamps.items():
            if stamp(path) != before:
                return f"{path} has changed"
        importlib.invalidate_caches()
        folder = self.script.folder()
        for entry in os.listdir(folder):
            name, path = entry.partition(".")[0], os.path.join(folder, entry)
            own = path if entry.endswith(".py") else os.path.join(path, "__init__.py")
            is_loaded = name in sys.modules and name not in (*sys.builtin_module_names, "__main__")
            if is_loaded and os.path.isfile(own) and own not in self.stamps:
                return f"{own} takes the place of a module that was imported"
        if not set(self.wanted) <= set(plan(self.script, self.order)[0]):
            return "the script's imports have changed"
        return None

    def begin(self, attempt: dict[str, Any]) -> None:
        argv = [raw(word) for word in attempt["argv"]]
        env = {raw(name): raw(value) for name, value in attempt["env"]}
        changed = [raw(name) for name in attempt["changed"]]
        try:
            # Staging may have put another folder in its place.
            os.chdir(raw(attempt["dir"]))
            why = self.staleness([os.fsdecode(name) for name in changed])
        except OSError as error:
            why = str(error)
        if why:
            self.tell(say=f"starting cold: {why}")
            os.execvpe(argv[0], argv, env)
        for name in changed:
            if name in env:
                os.environb[name] = env[name]
            else:
                os.environb.pop(name, None)
        words = [os.fsdecode(word) for word in argv]
        sys.argv[1:] = words[self.order["target"] + 1 :]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = words[1:]
        for number, file in enumerate(self.printed, 1):
            with file, open(number, "wb", closefd=False) as stream:
                file.seek(0)
                stream.write(file.read())
        self.socket.close()
        if "torch.distributed" in sys.modules and os.environ.get("RANK", "0") != "0":
            time.sleep(HEAD_START_SECONDS)


def is_module(loaded: object) -> bool:
    return issubclass(type(loaded), type(sys))


def step_aside(standby: Standby) -> None:
    """Leaves the path and the variables as they would be without this file."""
    here, path = os.path.dirname(__file__), standby.order["path"]
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)
    if path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environb[b"PYTHONPATH"] = raw(path)
    del sys.modules["trainit_imports"]
    own = sys.modules.pop(__name__)
    site.execsitecustomize()
    # The import that runs this file expects to find a module of its name.
    sys.modules.setdefault(__name__, own)
    if site.ENABLE_USER_SITE:
        site.execusercustomize()


def main() -> None:
    if os.environ[ORDER] == "probe":
        os._exit(0)
    try:
        standby = Standby()
        step_aside(standby)
        standby.import_ahead()
        standby.begin(standby.wait_for_attempt())
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        os._exit(130)
    except BaseException:
        # Python would print it, and then run the script before its time.
        try:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)


if ORDER in os.environ:
    main()
