"""The thread pool that runs every parallel kernel. `NUMBA_NUM_THREADS` sets its size.

Numba's own threading layers either fail in a forked child or abort when two Python threads use them at once.
This pool is recreated after a fork, and a thread that finds it locked runs its kernel serially. This module
manages the threads; `work_stealing.py` distributes the jobs.
"""

import atexit
import os
import threading
from collections.abc import Callable
from functools import wraps
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from minicnn.kernels.runtime.jit import kernel
from minicnn.kernels.runtime.work_stealing import (
    POOL_SIZE,
    SLOT_BYTES,
    SLOT_FIELDS,
    THREAD_INDEX,
    get_thread_index,
    parallel_range,
    run_worker_loop,
)

__all__ = ["THREAD_COUNT", "get_thread_index", "parallel", "parallel_range"]

THREAD_COUNT: int = config.NUMBA_NUM_THREADS


class _ThreadPool:
    """A table of worker slots. Slot 0 is the calling thread's, and each other slot has a worker thread."""

    def __init__(self, size: int) -> None:
        self.slots = np.zeros((size, SLOT_FIELDS), np.int64)
        self.slots[:, THREAD_INDEX], self.slots[:, POOL_SIZE] = range(size), size
        self.address = self.slots.ctypes.data
        self.lock = threading.Lock()
        self.unstarted_slots = [self.address + index * SLOT_BYTES for index in range(1, size)]
        self.workers: dict[threading.Thread, SimpleQueue[bool]] = {}
        self.idle_workers: list[SimpleQueue[bool]] = []
        self.stopped = False

    def wake(self) -> None:
        """Start the workers that do not exist yet, and wake the idle ones."""
        # An entry is removed only after its action, so a KeyboardInterrupt can repeat the action but not
        # lose it. Both repeats are harmless: an extra wake-up, or a second thread that polls the same slot.
        while self.unstarted_slots:
            slot = self.unstarted_slots[0]
            threading.Thread(target=self._work, args=[slot], name="minicnn", daemon=True).start()
            del self.unstarted_slots[0]
        while self.idle_workers:
            self.idle_workers[0].put(True)
            del self.idle_workers[0]

    def _work(self, slot: int) -> None:
        # The worker registers itself, because only the main thread receives interrupts.
        wake_queue = self.workers[threading.current_thread()] = SimpleQueue()
        while not self.stopped:
            run_worker_loop(slot)
            self.idle_workers.append(wake_queue)
            wake_queue.get()

    def shutdown(self) -> None:
        """Stop and join the workers: one that still polls at exit would read freed memory."""
        if self.lock.acquire(timeout=1):
            self.stopped = True
            for worker, wake_queue in self.workers.copy().items():
                wake_queue.put(True)
                worker.join()
            self.lock.release()


_pool = _ThreadPool(THREAD_COUNT)


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a kernel in explicit SIMD, and supply its first argument, `worker_slot` (work_stealing.py)."""
    compiled = kernel(function, explicit_simd=True)

    @wraps(function)
    def run(*arguments: Any) -> None:
        pool = _pool
        if pool.lock.locked():
            pool = _ThreadPool(1)
        with pool.lock:
            if pool.idle_workers or pool.unstarted_slots:
                pool.wake()
            compiled(pool.address, *arguments)

    return run


def _restart_in_child() -> None:
    global _pool
    _pool = _ThreadPool(THREAD_COUNT)
    global_compiler_lock.release()


atexit.register(lambda: _pool.shutdown())
if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit the compiler's lock, and never release it.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=_restart_in_child,
    )
