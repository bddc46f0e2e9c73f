"""The lease that lets only one command write a dataset at a time.

It needs nothing from storage but "create if absent", which it tests each time. Leases are numbered files, and
the highest number is the current one. Its holder rewrites it as a heartbeat. Another process takes the next
number once the lease is released, the holder is known to be dead, or it has watched the heartbeat stop. The
clocks of two machines are never compared.
"""

import logging
import math
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.storage import Location
from stainops.store.ledger import Ledger

log = logging.getLogger(__name__)

_HEARTBEAT = 5.0  # seconds
_SILENCE = 45.0
_PATIENCE = 300.0


class Lease:
    """A context manager that waits for any other writer of a dataset, and then keeps other writers out.

    Args:
        root: The dataset, or another folder to lock.
        silence: The seconds without a heartbeat after which a lease may be taken over.
        patience: The seconds to wait for another writer, or for storage to allow a renewal.
        wait: Wait for another writer without a time limit.
    """

    def __init__(
        self, root: Location, *, silence: float = _SILENCE, patience: float = _PATIENCE, wait: bool = False
    ) -> None:
        self._root = root
        self._folder = Ledger(root).leases
        self._silence = silence
        self._interval = min(_HEARTBEAT, silence / 5)
        self._patience = patience
        self._wait = math.inf if wait else patience
        self.number = 0
        self.has_waited = False
        self._renewed_at = 0.0
        self._stopping = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._wait
        try:
            while not self._take(self._wait_until_free(deadline) + 1):
                pass
        except StorageError as error:
            raise SetupError(str(error)) from None
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._heartbeat_thread.join()
        self._release()

    @property
    def is_held(self) -> bool:
        """Whether the last heartbeat is too recent for another run to have taken over."""
        # This uses the wall clock, because the monotonic one stops while a machine is suspended.
        return abs(time.time() - self._renewed_at) < self._silence / 2

    def check(self) -> None:
        """Raise if another run has taken over the lease, as it may after this one was suspended or cut off.

        While storage is unreachable, this blocks and retries, so that the caller starts no work in the
        meantime.
        """
        deadline = time.monotonic() + self._patience
        while not self.is_held:
            try:
                if not self._renew():
                    raise StainopsError(f"another run took over {self._root} while this one was silent")
                return
            except StorageError as error:
                if time.monotonic() > deadline:
                    raise StorageError(f"stopping, as the lease cannot be renewed: {error}") from None
                time.sleep(self._interval)

    def _wait_until_free(self, deadline: float) -> int:
        """Wait until the latest lease is released or expired, and return its number."""
        seen, since = None, 0.0
        while True:
            number = latest_lease(self._root)
            try:
                holder = _Holder.model_validate_json(self._file(number).read_if_present() or b"")
            except ValidationError:  # The lease was released, or has never been taken.
                return number
            now = time.monotonic()
            if holder.is_known_dead() or (holder == seen and now - since > self._silence):
                return number
            owner = f"process {holder.pid} on {holder.host}"
            if now > deadline:
                raise SetupError(
                    f"another run ({owner}) is writing {self._root}; try again when it has ended"
                )
            if not self.has_waited:
                self.has_waited = True
                log.warning("Waiting for another run on %s (%s)", self._root, owner)
            if holder != seen:
                seen, since = holder, now
            time.sleep(min(1, self._silence / 10))

    def _take(self, number: int) -> bool:
        """Try to create the lease with this number, and return whether this process now holds it.

        Raise `SetupError` if the store lets the same lease be created twice.
        """
        self.number, self._renewed_at = number, time.time()
        if not self._file(number).create(_Holder.now().encode()):
            return False
        was_created_twice = self._file(number).create(_Holder.now().encode())
        numbers = _lease_numbers(self._root)
        if max(numbers) > number:  # Another process has used and deleted this number in the meantime.
            return False
        if was_created_twice:
            self._release()
            raise SetupError(
                f"the store of {self._root} ignores conditional writes (If-None-Match), so two runs could "
                "write it at once; upgrade the store, or use one that honours them, such as AWS S3 or MinIO"
            )
        for old in set(numbers) - {number}:
            self._file(old).delete()
        return True

    def _release(self) -> None:
        with suppress(StorageError):  # A lease that cannot be released expires by itself.
            self._file(self.number).write(b"")

    def _keep_renewing(self) -> None:
        while not self._stopping.wait(self._interval):
            with suppress(StorageError):
                self._renew()

    def _renew(self) -> bool:
        """Write a heartbeat, and return whether this lease is still the latest."""
        now = time.time()
        self._file(self.number).write(_Holder.now().encode())
        held = latest_lease(self._root) == self.number
        self._renewed_at = now if held else 0.0
        return held

    def _file(self, number: int) -> Location:
        return self._folder / str(number)


def latest_lease(root: Location) -> int:
    """Return the number of the latest lease on a dataset, or 0 if there has been none."""
    return max(_lease_numbers(root), default=0)


def _lease_numbers(root: Location) -> list[int]:
    names = (entry.location.name for entry in Ledger(root).leases.entries())
    return [int(name) for name in names if name.isdecimal()]


class _Holder(BaseModel):
    """The content of a lease file: the process that holds it, and a value that changes at each heartbeat."""

    host: str
    pid: int
    pid_space: str
    beat: str

    @classmethod
    def now(cls) -> Self:
        beat = uuid.uuid4().hex
        return cls(host=socket.gethostname(), pid=os.getpid(), pid_space=_pid_space(), beat=beat)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    def is_known_dead(self) -> bool:
        """Return whether the holder ran on this machine, in this PID namespace, and has exited."""
        if (self.host, self.pid_space) != (socket.gethostname(), _pid_space()):
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def _pid_space() -> str:
    """Return an ID of this boot and PID namespace, or "" if the system gives none.

    A host name is not enough, because containers can share one and still not see each other's processes.
    """
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}{Path('/proc/self/ns/pid').readlink()}"
    return ""
