"""Ways to do some work after a delay, off the main thread.

Each returns a function that waits for the work and ends the threads.
"""

import _thread
import asyncio
import functools
import operator
import os
import queue
import select
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool


def in_a_thread(*steps, daemon=False):
    thread = threading.Thread(target=lambda: [step() for step in steps], daemon=daemon)
    thread.start()
    return thread.join


def by_timer(seconds, work):
    timer = threading.Timer(seconds, work)
    timer.start()
    return timer.join


def by_thread_busy_in_python(seconds, work):
    def compute():
        for _ in range(int(seconds * 50)):
            sum(n * n for n in range(500))
            time.sleep(0.02)

    return in_a_thread(compute, work)


def by_daemon_waiting_for_an_event(seconds, work):
    return in_a_thread(lambda: threading.Event().wait(seconds), work, daemon=True)


def by_thread_waiting_for_a_process(seconds, work):
    return in_a_thread(lambda: subprocess.run(["sleep", str(seconds)], check=True), work)


def by_consumer_of_a_queue(seconds, work):
    tasks = queue.Queue()
    joins = [in_a_thread(lambda: tasks.get()()), by_timer(seconds, lambda: tasks.put(work))]
    return lambda: [join() for join in joins]


def by_event_loop(seconds, work):
    return in_a_thread(lambda: asyncio.run(asyncio.sleep(seconds, work))())


def by_pool_busy_in_c(seconds, work):
    pool = ThreadPoolExecutor(1)
    pool.submit(time.sleep, seconds)
    done = pool.submit(work)
    return lambda: (done.result(), pool.shutdown())


def by_pool_busy_in_a_shell(seconds, work):
    pool = ThreadPoolExecutor(1)
    pool.submit(os.system, f"sleep {seconds}")
    done = pool.submit(work)
    return lambda: (done.result(), pool.shutdown())


def by_callback_of_a_pool(seconds, work):
    pool = ThreadPoolExecutor(2)
    reading = pool.submit(select.select, [], [], [], seconds)
    # Were the reading over already, the callback would run here, and so it must not block.
    handed_on = queue.SimpleQueue()
    reading.add_done_callback(lambda _: handed_on.put(pool.submit(work)))
    return lambda: (handed_on.get().result(), pool.shutdown())


def by_idle_pool_that_a_process_wakes(seconds, work):
    threads, processes = ThreadPoolExecutor(1), ProcessPoolExecutor(1)
    threads.submit(int).result()
    handed_on = queue.SimpleQueue()
    sleeping = processes.submit(time.sleep, seconds)
    sleeping.add_done_callback(lambda _: handed_on.put(threads.submit(work)))
    return lambda: (handed_on.get().result(), processes.shutdown(), threads.shutdown())


def by_multiprocessing_thread_pool(seconds, work):
    pool = ThreadPool(1)
    pool.apply_async(time.sleep, [seconds])
    done = pool.apply_async(work)
    return lambda: (done.get(), pool.close(), pool.join())


def by_thread_without_python_frames(seconds, work):
    """As an extension's own thread is, until it calls back."""
    done = _thread.allocate_lock()
    done.acquire()
    steps = [functools.partial(time.sleep, seconds), work, done.release]
    _thread.start_new_thread(list, (map(operator.methodcaller("__call__"), steps),))
    return done.acquire


LATER = (
    *(by_timer, by_thread_busy_in_python, by_daemon_waiting_for_an_event),
    *(by_thread_waiting_for_a_process, by_consumer_of_a_queue, by_event_loop),
    *(by_pool_busy_in_c, by_pool_busy_in_a_shell, by_callback_of_a_pool),
    *(by_idle_pool_that_a_process_wakes, by_multiprocessing_thread_pool),
    by_thread_without_python_frames,
)
