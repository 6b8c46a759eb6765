"""Memory and semaphores that the CPU ranks of one host share.

The file has no name at any time, so nothing is left behind however the job ends. The other ranks reach it
through the first rank's `/proc/<pid>/fd`.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO

import psutil

from meshwright.distributed.contention import Contention
from meshwright.errors import DeviceError, RankError
from meshwright.support.units import format_bytes

FOLDER = "/dev/shm"
SLOT_BYTES = 1 << 20
_LINE_BYTES = 128
"""Each semaphore and each header has a cache line to itself."""
_CHECK_SECONDS = 0.2
_SPINS_IN_A_CROWD = 100


class Peer(ctypes.Structure):
    _fields_ = (
        ("outgoing", ctypes.c_void_p),
        ("incoming", ctypes.c_void_p),
        ("headers", ctypes.c_void_p * 2),
        ("slots", ctypes.c_void_p * 2),
    )


class Mailbox(ctypes.Structure):
    """Shared with the C code in backends/cpu/c/all_reduce.c, as `Peer` is."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("turn", "heard", "size", "index", "spins", "slot_bytes")),
        ("peers", ctypes.POINTER(Peer)),
    )


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def segment_bytes(size: int) -> int:
    return _data_offset(size) + 2 * size * SLOT_BYTES


def _data_offset(size: int) -> int:
    return -(-(size * size + 2 * size) * _LINE_BYTES // mmap.PAGESIZE) * mmap.PAGESIZE


def create(size: int) -> IO[bytes]:
    """Reserves every page now: running out later would be a bus error in the middle of a collective."""
    file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
    try:
        os.posix_fallocate(file.fileno(), 0, segment_bytes(size))
    except OSError:
        file.close()
        raise DeviceError(
            f"Too little shared memory: {size} CPU ranks need {format_bytes(segment_bytes(size))} in "
            f"{FOLDER}, which has {format_bytes(shutil.disk_usage(FOLDER).free)} free. Enlarge it (docker "
            "run --shm-size), or set MESHWRIGHT_SHARED_MEMORY=0 to use the slower gloo."
        ) from None
    return file


class Segment:
    """Two slots per rank, used in turn, and a semaphore for each ordered pair of ranks.

    A rank can be at most one round ahead of its peers, so it never overwrites a slot that is being read.
    POSIX semaphores order memory, which makes this right on weakly ordered processors too.
    """

    def __init__(self, path: str, index: int, ranks: Sequence[int], pids: Sequence[int], spins: int) -> None:
        size = len(ranks)
        with open(path, "r+b") as file:
            self.memory = mmap.mmap(file.fileno(), segment_bytes(size))
        self._index, self._size, self._most_spins = index, size, spins
        self.while_waiting: Callable[[], object] | None = None
        self._words = memoryview(self.memory).cast("q")
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

        def semaphore(receiver: int, sender: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(base + (receiver * size + sender) * _LINE_BYTES)

        # Calls that return at once keep the GIL, which is quicker; the one that sleeps gives it up.
        quick, sleeping = ctypes.PyDLL(None), ctypes.CDLL(None)
        self._post, self._try_wait, self._timed_wait = (
            quick.sem_post,
            quick.sem_trywait,
            sleeping.sem_timedwait,
        )
        peers = [peer for peer in range(size) if peer != index]
        self._outgoing = [semaphore(peer, index) for peer in peers]
        self._incoming = [(semaphore(index, peer), peer) for peer in peers]
        self._processes = {peer: (ranks[peer], psutil.Process(pids[peer])) for peer in peers}
        self._contention = list(map(Contention, pids))
        self._headers = [
            [(size * size + turn * size + each) * _LINE_BYTES // 8 for each in range(size)] for turn in (0, 1)
        ]
        everyone = [
            Peer(
                semaphore(each, index),
                semaphore(index, each),
                tuple(base + 8 * self._headers[turn][each] for turn in (0, 1)),
                tuple(base + self.slot_offset(turn, each) for turn in (0, 1)),
            )
            for each in range(size)
        ]
        self.mailbox = Mailbox(
            size=size, index=index, spins=spins, slot_bytes=SLOT_BYTES, peers=(Peer * size)(*everyone)
        )
        """Says which slot is in use, and lets the C interpreter take part in barriers."""
        for own, _ in self._incoming:
            if quick.sem_init(own, 1, 0):
                raise OSError("semaphores cannot be shared between processes here")

    def slot_offset(self, turn: int, index: int) -> int:
        return _data_offset(self._size) + (turn * self._size + index) * SLOT_BYTES

    def barrier(self, label: int) -> None:
        """Publishes this rank's slot and waits for the others'. All must give the same `label`."""
        self._words[self._headers[self.mailbox.turn][self._index]] = label
        for semaphore in self._outgoing:
            self._post(semaphore)
        self.receive(0)

    def receive(self, heard: int) -> None:
        """Ends a barrier in which this rank has `heard` from that many peers."""
        headers, words, try_wait = self._headers[self.mailbox.turn], self._words, self._try_wait
        for semaphore, peer in self._incoming[heard:]:
            for _ in range(self.mailbox.spins):
                if not try_wait(semaphore):
                    break
            else:
                self._sleep(semaphore, peer)
            if words[headers[peer]] != words[headers[self._index]]:
                raise RankError(
                    f"Rank {self._processes[peer][0]} is in another collective than this rank. Every rank "
                    "must make the same calls to the model, in the same order."
                )
        self.mailbox.turn ^= 1

    def _sleep(self, semaphore: ctypes.c_void_p, peer: int) -> None:
        rank, process = self._processes[peer]
        # Spinning would keep the peer, or the work that holds it up, from this core.
        is_crowded = self._contention[self._index].is_high() | self._contention[peer].is_high()
        self.mailbox.spins = min(self._most_spins, _SPINS_IN_A_CROWD) if is_crowded else self._most_spins
        is_gone = False
        while True:
            seconds, fraction = divmod(time.time() + _CHECK_SECONDS, 1)
            if not self._timed_wait(semaphore, ctypes.byref(_Timespec(int(seconds), int(fraction * 1e9)))):
                return
            if self.while_waiting:
                self.while_waiting()
            if is_gone:
                raise RankError(f"Rank {rank} ended while this rank was waiting for it in a collective.")
            is_gone = _is_gone(process)  # one more wait follows: it may have posted just before it left


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
