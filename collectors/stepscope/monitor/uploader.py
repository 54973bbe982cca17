"""Ships the host's files to the store, on a thread of its own, for as long as the run lasts."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from stepscope.errors import StepscopeError
from stepscope.remote import backends, outbox
from stepscope.remote.shipping import MissingRunError, Shipper
from stepscope.runinfo.record import RunRecord
from stepscope.store.layout import Host

POLL_SECONDS = 0.1
RETRY_SECONDS = 2.0
# The host that created the run may ship its manifest a little later than this one looks for it.
MAX_MANIFEST_WAIT_SECONDS = 20.0
# A mount that hangs raises no error, so this long without progress counts as one.
MAX_STORE_SILENCE_SECONDS = 30.0
# After the run, a store that stays away this long is left to `stepscope sync`.
MAX_FINAL_WAIT_SECONDS = 60.0


class Uploader:
    def __init__(self, host: Host, store: str) -> None:
        self._host = host
        self._store = store
        self._shipper = Shipper(host, store)
        self._consequence = (
            f"The data waits in {host.folder.parents[1]} and is sent when the store is back. If"
            " the run ends first, run `stepscope sync` on this machine."
        )
        self._began = self._upload_began = time.monotonic()
        self._is_shipping = self._has_shipped = self._is_finishing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        for task in (self._report_timeouts, _clear_old_runs):
            threading.Thread(target=task, daemon=True).start()

    def finish(self, is_replaced: Callable[[], bool]) -> None:
        """Uploads the rest, unless `is_replaced()` says that a new monitor has taken over."""
        self._is_finishing = True
        last_progress = time.monotonic()
        while self._thread.is_alive() and not is_replaced():
            self._thread.join(POLL_SECONDS)
            last_progress = max(last_progress, self._shipper.last_progress)
            if time.monotonic() - last_progress > MAX_FINAL_WAIT_SECONDS:
                break

    def _run(self) -> None:
        while self._host.folder.exists():
            is_final, flush_requests = self._is_finishing, outbox.flush_requests(self._host)
            writers = outbox.writers(self._host.folder)
            may_grow = is_final and self._has_open_env()
            succeeded = self._upload(is_final, flush=bool(flush_requests))
            with contextlib.suppress(OSError):
                if succeeded and is_final:
                    outbox.mark_delivered(self._host, writers, may_grow)
                for request in flush_requests if succeeded else ():
                    request.unlink()
            if succeeded and is_final:
                return
            self._sleep(succeeded)

    def _has_open_env(self) -> bool:
        """Whether a worker still records. What it writes after the monitor is left to `sync`."""
        try:
            record = RunRecord(self._host.folder.parents[1], wait_for_exit_codes=False)
        except StepscopeError:
            return True
        return any(
            stream.closed is None and stream.process.end.kind == "running"
            for stream in record.streams.values()
            if stream.process.host.folder == self._host.folder
        )

    def _upload(self, is_final: bool, flush: bool) -> bool:
        self._upload_began, self._is_shipping = time.monotonic(), True
        try:
            with backends.store_errors(self._store, self._consequence):
                try:
                    self._shipper.ship(is_final, flush=flush)
                except MissingRunError as error:
                    if self._has_shipped:
                        raise StepscopeError(str(error)) from None
                    if time.monotonic() - self._began < MAX_MANIFEST_WAIT_SECONDS:
                        return False
                    raise StepscopeError(f"{error}; all machines must see the same store") from None
        except StepscopeError as error:
            outbox.set_problem(self._host, str(error))
            return False
        finally:
            self._is_shipping = False
        self._has_shipped = True
        outbox.set_problem(self._host, None)
        return True

    def _sleep(self, succeeded: bool) -> None:
        deadline = time.monotonic() + (self._shipper.pause if succeeded else RETRY_SECONDS)
        while time.monotonic() < deadline:
            if succeeded and (self._is_finishing or outbox.flush_requests(self._host)):
                return
            time.sleep(POLL_SECONDS)

    def _report_timeouts(self) -> None:
        while True:
            time.sleep(MAX_STORE_SILENCE_SECONDS / 10)
            silence = time.monotonic() - max(self._upload_began, self._shipper.last_progress)
            if self._is_shipping and silence > MAX_STORE_SILENCE_SECONDS:
                cause = f"no answer in {MAX_STORE_SILENCE_SECONDS:.0f} s"
                outbox.set_problem(
                    self._host, backends.unreachable_message(self._store, cause, self._consequence)
                )


def _clear_old_runs() -> None:
    with contextlib.suppress(OSError):
        outbox.clear_delivered()
