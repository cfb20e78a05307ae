"""Events that several threads add are written without waiting for a later one."""

import threading

from commsan.recorder.fingerprints.event_queue import EventQueue


def test_an_event_added_just_before_the_lock_is_released_is_written():
    queue, lock, written = EventQueue(), threading.Lock(), []

    class Contended:
        acquire = lock.acquire

        def release(self):
            if written == ["first"]:
                queue.when_ready([], lambda: written.append("second"))
            lock.release()

    queue._writing = Contended()
    queue.when_ready([], lambda: written.append("first"))
    assert written == ["first", "second"]
