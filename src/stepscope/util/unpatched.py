"""Threads, locks, queues and sleep as Python has them, also under gevent and eventlet.

Those libraries replace the functions inside the standard modules with ones for greenlets. A second
instance of a C module has the originals, whenever the job makes its patches.
"""

from typing import TYPE_CHECKING

from stepscope.util.private_imports import second_instance

__all__ = [
    "Empty",
    "RLock",
    "SimpleQueue",
    "allocate_lock",
    "get_ident",
    "get_native_id",
    "sleep",
    "stack_size",
    "start_new_thread",
]


if TYPE_CHECKING:
    from _thread import allocate_lock, get_ident, get_native_id, stack_size, start_new_thread
    from queue import Empty, SimpleQueue
    from threading import RLock
    from time import sleep
else:
    _thread, _queue = second_instance("_thread"), second_instance("_queue")
    allocate_lock, RLock = _thread.allocate_lock, _thread.RLock
    get_ident, get_native_id = _thread.get_ident, _thread.get_native_id
    stack_size, start_new_thread = _thread.stack_size, _thread.start_new_thread
    Empty, SimpleQueue = _queue.Empty, _queue.SimpleQueue
    sleep = second_instance("time").sleep
