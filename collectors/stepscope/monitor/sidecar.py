"""Starts stepscope's side processes, detached so that the program is not affected by them."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stepscope import settings, windows

# Neither the user's folder nor their `sitecustomize` may decide what `import stepscope` means.
# The default path follows, since a script's folder can be site-packages, as a Jupyter kernel's is.
_BOOT = (
    "import sys; sys.path[:] = sys.argv.pop(1).split('\\n') + [path for path in sys.path if path];"
    " import importlib; importlib.import_module(sys.argv.pop(1)).main(sys.argv[1:])"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Sidecar:
    """A process that is no child of this one, so that `wait()` and Ctrl-C pass it by.

    The module's `main` gets `arguments`, then "--", then the numbers of `descriptors`.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        descriptors: Sequence[int] = (),
        log: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        environment = {**os.environ, **_ONE_THREAD, **(variables or {}), settings.DISABLE: "1"}
        command = python_command(module, [*arguments, "--"])
        self._process: subprocess.Popen[bytes] | None = None
        with open(log or os.devnull, "ab") as output:
            if sys.platform == "win32":
                self._start_on_windows(command, descriptors, environment, output.fileno())
                return
            # The pipe ends when the side process does: nothing else holds its write end.
            self._exit_pipe, write_end = os.pipe()
            try:
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *command, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    pass_fds=[write_end, *descriptors],
                    start_new_session=True,
                    check=True,
                )
            finally:
                os.close(write_end)

    if sys.platform == "win32":

        def _start_on_windows(
            self, command: list[str], descriptors: Sequence[int], env: dict[str, str], output: int
        ) -> None:
            import msvcrt

            handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            command, env = windows.direct_command(command, env)
            self._process = subprocess.Popen(
                [*command, *map(str, handles)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            for handle in handles:
                os.set_handle_inheritable(handle, False)

    def has_ended(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for the process to end, and returns whether it has."""
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return self._process.returncode is not None
        poller = select.poll()
        poller.register(self._exit_pipe, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            os.close(self._exit_pipe)


def python_command(
    module: str, arguments: Sequence[str], with_own_folders: bool = False
) -> list[str]:
    """Returns the command that calls the `main` of one of stepscope's modules.

    `with_own_folders` lets it import the user's modules.
    """
    script_folder = os.path.dirname(os.path.abspath(sys.argv[0])) if sys.argv else ""
    paths = [path for path in sys.path if path not in ("", ".", script_folder, os.getcwd())]
    paths = [*sys.path, os.getcwd()] if with_own_folders else paths
    paths.append(str(Path(__file__).parents[2]))
    return [sys.executable, "-c", _BOOT, "\n".join(paths), module, *arguments]


def ignore_stop_signals() -> None:
    """Ignores SIGTERM and SIGINT, so as to see the end of a job that a scheduler signals whole."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def split_arguments(arguments: list[str]) -> tuple[list[str], list[int]]:
    """Returns the arguments and the descriptors that `Sidecar` passed to this process."""
    split = len(arguments) - 1 - arguments[::-1].index("--")
    numbers = [int(number) for number in arguments[split + 1 :]]
    if sys.platform == "win32":
        import msvcrt

        numbers = [msvcrt.open_osfhandle(handle, os.O_BINARY) for handle in numbers]
    return arguments[:split], numbers
