"""A process that records rows with one logger when it is told to, and the handle on it.

Its parent is a subreaper, so that the CPU time of helpers counts even if they detach themselves.
"""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from array import array
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil
from benchmarks.peers.isolation import require_isolation
from benchmarks.peers.loggers import LOGGERS

PR_SET_CHILD_SUBREAPER = 36
TIMEOUT_SECONDS = 120
THIS_PROGRAM = (sys.executable, "-m", "benchmarks.peers.trainer")


class Trainer:
    def __init__(self, name: str, folder: Path, rows_file: Path) -> None:
        self.name, self._folder, self._store = name, folder, folder / "store"
        self._store.mkdir(parents=True)
        (folder / "returned").write_bytes(bytes(8))
        self._connection, theirs = Pipe()
        with theirs, open(folder / "output", "wb") as output:
            self._reaper = subprocess.Popen(
                [*THIS_PROGRAM, "record", name, folder, rows_file, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._reaper.poll() is None:
            for process in psutil.Process(self._reaper.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._reaper.wait()

    def wait_for_start(self) -> float:
        """The seconds from before the import until the first row has been recorded."""
        self._pid, self._setup_cpu, seconds = self._receive("started")
        return seconds

    def time_block(self, steps: int) -> array:
        """The nanoseconds of each call."""
        self._connection.send(("time", steps))
        return self._receive("timed")

    def keep_recording(self, steps_per_second: int) -> None:
        self._connection.send(("pace", steps_per_second))

    def close(self) -> None:
        self._connection.send(("close", None))

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def wait_for_end(self) -> float:
        """Waits for the helpers too, and gives the CPU seconds of all since before the import."""
        return self._receive("ended") - self._setup_cpu

    def returned_steps(self) -> int:
        return int.from_bytes((self._folder / "returned").read_bytes(), sys.byteorder)

    def stored_steps(self) -> int:
        command = [*THIS_PROGRAM, "count", self.name, self._store]
        reader = subprocess.run(command, capture_output=True, text=True)
        if reader.returncode:
            raise SystemExit(f"{self.name}'s reader failed:\n{reader.stderr}")
        return int(reader.stdout.split()[-1])

    def stored_bytes(self) -> int:
        paths = self._store.rglob("*")
        return sum(
            path.stat().st_size for path in paths if path.is_file() and not path.is_symlink()
        )

    def _receive(self, expected: str):
        with contextlib.suppress(EOFError):
            if self._connection.poll(TIMEOUT_SECONDS):
                kind, value = self._connection.recv()
                if kind == expected:
                    return value
        raise SystemExit(
            f"{self.name} has not {expected}:\n{(self._folder / 'output').read_text()}"
        )


def time_calls(record, rows) -> array:
    clock, times = time.perf_counter_ns, array("q")
    for step, duration, reward, episode, digest, result in rows:
        began = clock()
        record(step, duration, reward, episode, digest, result)
        times.append(clock() - began)
    return times


def record_until_killed(record, rows, steps_per_second: int, returned) -> None:
    began = time.monotonic()
    for number, row in enumerate(rows):
        time.sleep(max(0, began + number / steps_per_second - time.monotonic()))
        record(*row)
        returned[0] += 1


def run_commands(name: str, folder: Path, rows_file: Path, connection: Connection) -> None:
    rows = iter(pickle.loads(rows_file.read_bytes()))  # This imports numpy, as any trainer has.
    gc.freeze()  # Else a logger that sets off a collection would pay for a walk over these rows.
    with open(folder / "returned", "r+b") as file:
        returned = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    setup_cpu, began = time.process_time(), time.perf_counter()
    with LOGGERS[name].open(folder / "store") as record:
        record(*next(rows))
        returned[0] = 1
        connection.send(("started", (os.getpid(), setup_cpu, time.perf_counter() - began)))
        for order, amount in iter(connection.recv, ("close", None)):
            if order == "pace":
                record_until_killed(record, rows, amount, returned)
            else:
                times = time_calls(record, itertools.islice(rows, amount))
                returned[0] += len(times)
                connection.send(("timed", times))


def record_under_reaper(name: str, folder: str, rows_file: str, descriptor: str) -> None:
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise SystemExit("This process cannot become a subreaper.")
    if os.fork() == 0:
        run_commands(name, Path(folder), Path(rows_file), connection)
        return
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    connection.send(("ended", usage.ru_utime + usage.ru_stime))


def print_count(name: str, store: str) -> None:
    print(LOGGERS[name].count(Path(store)))


if __name__ == "__main__":
    require_isolation()
    {"record": record_under_reaper, "count": print_count}[sys.argv[1]](*sys.argv[2:])
