"""Starts, joins and finishes this process's recording."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType

from stepscope import settings, system
from stepscope.errors import UsageError, describe, forget_warnings, warn_once
from stepscope.monitor.launch import claim_succession, start_monitor
from stepscope.probes import crashes, membership, provenance
from stepscope.probes.attendant import Attendant
from stepscope.probes.console import ConsoleCapture
from stepscope.probes.recorder import LEADER, WORKER, Recorder
from stepscope.store import layout, locations, outbox
from stepscope.store.layout import Host, Json, PathLike

# `finish` waits this long for the monitor, so that the run's folder is at rest afterwards.
MONITOR_WAIT_SECONDS = 0.6
# At its end, a program waits this long for its last rows to be shipped, if the store answers.
LAST_SHIPMENT_SECONDS = 5.0
# There the warning about forking with threads comes after the hooks, so ours must return later.
_COUNTS_THREADS_AFTER_FORK = sys.version_info >= (3, 13)


class _Session:
    """All that is attached to the process while it records."""

    def __init__(self, run: Path, role: str, has_leader: bool, is_fork: bool = False) -> None:
        """`has_leader` says that another process leads the run."""
        self.has_leader = has_leader
        host, is_first_on_host = Host.join(run)
        self.recorder = Recorder(run, host, role)
        needs_monitor = is_first_on_host or (not is_fork and claim_succession(host))
        self.monitor = start_monitor(host) if needs_monitor else None
        self.is_shipped = outbox.destination(host) is not None
        self.console: ConsoleCapture | None = None
        self.attendant: Attendant | None = None
        self.is_awake = False
        self.owns_run = False
        self.was_asked_for = False
        crashes.attach(self.recorder)

    def wake(self) -> None:
        """A forked child gets a thread only once it records something."""
        if self.attendant is None:
            self.attendant = Attendant(self.recorder.folder, self.check_health)
        self.attendant.start()
        self.is_awake = True

    def check_health(self) -> None:
        run = self.recorder.run
        if self.console is not None:
            self.console.keep_flowing()
        if not os.path.isdir(run / layout.HOSTS_FOLDER):
            step_aside(FileNotFoundError(f"{run} was deleted"))
        elif self.monitor is not None and (problem := self.monitor.problem()):
            warn_once("recorder", problem)
        if self.is_shipped and (problem := outbox.unsaid_problem(self.recorder.host)):
            warn_once("store", problem)

    def see_off(self) -> None:
        """Under `stepscope run`, the launcher does the waiting."""
        is_last = self.recorder.role == LEADER and settings.LAUNCHER_PID not in os.environ
        if self.is_shipped and is_last:
            outbox.wait_for_a_round(self.recorder.host, LAST_SHIPMENT_SECONDS)
            self.check_health()


_session: _Session | None = None
_lock = threading.RLock()
_has_finished = False
_has_failed = False
_hooks_installed = False


def active_recorder() -> Recorder | None:
    """This process's recorder. The first use starts a run, or joins the parent's."""
    session = _session
    if _has_failed:
        return None
    if session is None:
        if _has_finished:
            return None
        ensure_run()
        session = _session
    if session is None:
        return None
    if not session.is_awake:
        with _lock, harmless():
            session.wake()
    return session.recorder


def ensure_run() -> None:
    if _session is None and not _has_failed and not settings.flag(settings.DISABLE):
        with _lock, harmless():
            if _session is None:
                _begin(membership.find_or_create_run(None, None, None, was_asked_for=False))


def invitation() -> Json | None:
    """Plain data with which a process on any machine can `join` this one's run."""
    recorder = active_recorder()
    return None if recorder is None else membership.invitation_to(recorder.run)


def join(invitation: Json | None, label: str) -> None:
    """Record into the inviter's run from now on, as the process that `label` names."""
    if invitation is None or _has_failed or settings.flag(settings.DISABLE):
        return
    with _lock, harmless():
        if membership.is_from_this_process(invitation):
            return
        if _session is not None and _session.recorder.run.name != Path(invitation["run"]).name:
            _finish(None, leaves=True)
        session = _session or _begin(membership.accept(invitation))
        session.wake()
        session.recorder.events.write("label", text=label)


class Recording:
    """What `start` returns. As a context manager, it finishes the run."""

    def __init__(self, session: _Session | None) -> None:
        self._session = session
        self.path: Path | None = session.recorder.run if session else None
        self.id: str | None = self.path.name if self.path else None

    def __repr__(self) -> str:
        return f"<stepscope recording {self.path or 'off'}>"

    def __enter__(self) -> Recording:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._session is _session:
            _finish(error)


def start(
    name: str | None = None,
    store: PathLike | None = None,
    config: object = None,
    *,
    console: bool = False,
    pids: Iterable[int] = (),
    stall_seconds: float | None = None,
) -> Recording:
    """Start a run, and finish the one before. In a child of a recording process, join that run.

    `console` captures stdout and stderr. `pids` are processes outside the program's own tree to
    sample, such as a simulator's server. `stall_seconds` replaces the learnt stall threshold.
    """
    global _has_failed
    _check_arguments(name, store, stall_seconds)
    extra_pids = _as_pids(pids)
    if settings.flag(settings.DISABLE):
        return Recording(None)
    with _lock:
        if _session is not None and not _can_adopt(_session, store):
            _finish(None)
        _has_failed = False
        forget_warnings()
        with harmless():
            session = _session or _begin(membership.find_or_create_run(name, store, config, True))
            session.was_asked_for = True
            session.wake()
            _describe(session, name, config)
            if extra_pids or stall_seconds:
                session.recorder.events.write("options", pids=extra_pids, stall=stall_seconds)
            if console and session.console is None and session.recorder.role == LEADER:
                session.console = ConsoleCapture.of_this_process(session.recorder.host)
        return Recording(None if _has_failed else _session)


def finish() -> None:
    """End the run now. Without this call, it ends with the process."""
    _finish(None)


def step_aside(error: BaseException, parent: _Session | None = None) -> None:
    """Stop recording in this process, and say so once. A child that could not join has `parent`."""
    global _has_failed
    _has_failed = True
    session = _session
    if session is not None:
        for source in list(session.recorder.sources):
            source.abandon()
        with contextlib.suppress(Exception):
            session.recorder.events.write("recorder_failed", error=describe(error))
    remedy = (
        "Check the store's disk space and permissions, or set STEPSCOPE_DIR to another folder."
        if isinstance(error, OSError)
        else "This is a fault in stepscope; please report it."
    )
    session = session or parent
    if session is None or _is_first_to_warn(session):
        message = f"Recording has stopped, training goes on ({describe(error)}). {remedy}"
        warn_once("recorder", message)


def _is_first_to_warn(session: _Session) -> bool:
    """A fault of the store meets every process of the run, and one warning is enough."""
    try:
        (session.recorder.run / layout.WARNED_FILE).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        # A deleted store is noticed by the leader too.
        return session.recorder.run.exists() or not session.has_leader
    return True


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        step_aside(error)


def _check_arguments(name: object, store: object, stall_seconds: object) -> None:
    if name is not None and not isinstance(name, str):
        raise UsageError(f"A run's name is text, not {type(name).__name__}. Pass name='...'.")
    if store is not None and not isinstance(store, (str, os.PathLike)):
        raise UsageError(f"store must be a folder's path or a URL, not {type(store).__name__}.")
    if stall_seconds is not None and not (
        isinstance(stall_seconds, (int, float)) and stall_seconds > 0
    ):
        raise UsageError(f"stall_seconds must be a positive number, not {stall_seconds!r}.")


def _as_pids(pids: Iterable[int]) -> list[int]:
    try:
        return [int(pid) for pid in ([pids] if isinstance(pids, (int, str)) else pids)]
    except (TypeError, ValueError):
        raise UsageError(f"pids must be a list of process ids, not {pids!r}.") from None


def _can_adopt(session: _Session, store: PathLike | None) -> bool:
    """Whether `start` only names the active run: one that is shared, or has barely begun."""
    if store is not None and not locations.belongs_in(
        session.recorder.run, locations.location(store)
    ):
        return False
    return not (session.owns_run and (session.was_asked_for or session.recorder.has_recorded_calls))


def _begin(place: membership.Place) -> _Session:
    global _session, _has_finished
    has_leader = membership.is_worker() and settings.ACTIVE_RUN in os.environ
    _session = _Session(place.run, LEADER if place.leads else WORKER, has_leader)
    _session.owns_run = place.is_own
    _has_finished = False
    membership.pass_on(place.run)
    _install_hooks()
    return _session


def _describe(session: _Session, name: str | None, config: object) -> None:
    given = {"name": name, "config": None if config is None else provenance.plain_config(config)}
    changes = {field: value for field, value in given.items() if value is not None}
    is_launched_program = settings.LAUNCHER_PID in os.environ and not membership.is_worker()
    if changes and (session.recorder.role == LEADER or is_launched_program):
        manifest = layout.read_manifest(session.recorder.run)
        if manifest.get("name_is_fixed"):
            changes.pop("name", None)
        layout.write_json(session.recorder.run / layout.MANIFEST_FILE, {**manifest, **changes})
    elif changes:
        session.recorder.events.write("described", **changes)


def _finish(error: BaseException | None, leaves: bool = False) -> None:
    global _session, _has_finished
    with _lock:
        session = _session
        if session is None:
            return
        recorder = session.recorder
        status = crashes.status_after(error)
        with harmless():
            session.check_health()
            if error is not None and status == "failed":
                crashes.record_exception(recorder, error, "run")
            if not (session.owns_run or leaves):
                # A shared run ends with its processes, whatever one of them says.
                return
        _session, _has_finished = None, True
        membership.stop_passing_on()
        crashes.detach()
        if session.attendant is not None:
            session.attendant.stop()
        with harmless():
            if session.console is not None:
                session.console.close()
            recorder.close()
            recorder.events.write("finished", status=status)
            if session.monitor is not None:
                session.monitor.wait(MONITOR_WAIT_SECONDS)
            session.see_off()


def _install_hooks() -> None:
    global _hooks_installed
    if not _hooks_installed:
        _hooks_installed = True
        atexit.register(_at_exit)
        gc.callbacks.append(_on_collection)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
            )


def _on_collection(stage: str, info: dict[str, int]) -> None:
    if _session is not None and not _has_failed:
        try:
            _session.recorder.on_collection(stage, info)
        except Exception as error:
            step_aside(error)


def _at_exit() -> None:
    gc.callbacks.remove(_on_collection)
    session = _session
    if session is not None:
        if session.attendant is not None:
            session.attendant.stop()
        with harmless():
            session.check_health()
            session.recorder.events.write("exiting", code=crashes.requested_exit_code())
        if session.console is not None:
            session.console.close()
        with harmless():
            session.see_off()


_fork_start = 0


def _before_fork() -> None:
    global _fork_start
    _fork_start = system.now()
    # Python warns about forking with threads, so ours is away for the moment.
    if _session is not None and _session.attendant is not None:
        _session.attendant.stop()


def _after_fork() -> None:
    if _session is not None:
        with harmless():
            if _session.attendant is not None and _COUNTS_THREADS_AFTER_FORK:
                _session.is_awake = False
                _session.recorder.at_next_reset = active_recorder
            elif _session.attendant is not None:
                _session.attendant.start()
            if not _has_failed:
                _session.recorder.events.write("fork", at=_fork_start, end=system.now())


def _in_forked_child() -> None:
    global _session, _lock
    parent, _session, _lock = _session, None, threading.RLock()
    if parent is None:
        return
    for source in list(parent.recorder.sources):
        source.abandon()
    # The fault handler must not go on writing to the parent's file, even if joining fails.
    crashes.detach()
    if not _has_failed and not sys.is_finalizing():
        try:
            has_leader = parent.has_leader or parent.recorder.role == LEADER
            _session = _Session(parent.recorder.run, WORKER, has_leader, is_fork=True)
        except Exception as error:
            step_aside(error, parent)
