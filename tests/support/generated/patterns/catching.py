"""Ways to survive a timeout. Each calls `wait`, and returns whether it returned."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor


def with_except(wait):
    try:
        wait()
    except RuntimeError:
        return False
    return True


def with_broad_except_further_up(wait):
    def poll(depth):
        return poll(depth - 1) if depth else wait()

    try:
        poll(40)
    except Exception:
        return False
    return True


def with_except_that_may_raise_again(wait):
    try:
        wait()
    except (OSError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise
        return False
    return True


def with_suppress(wait):
    with contextlib.suppress(RuntimeError):
        wait()
        return True
    return False


def tolerant(function):
    @functools.wraps(function)
    def wrapper():
        try:
            return function()
        except RuntimeError:
            return False

    return wrapper


def with_decorator(wait):
    @tolerant
    def attempt():
        wait()
        return True

    return attempt()


class Optional:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.has_returned = kind is None
        return isinstance(error, RuntimeError)


def with_context_manager(wait):
    with Optional() as attempt:
        wait()
    return attempt.has_returned


def with_generator_on_an_exit_stack(wait):
    @contextlib.contextmanager
    def best_effort():
        try:
            yield
        except RuntimeError:
            return

    with contextlib.ExitStack() as stack:
        stack.enter_context(best_effort())
        wait()
        return True
    return False


def with_future(wait):
    pool = ThreadPoolExecutor(1)
    error = pool.submit(wait).exception()
    pool.shutdown()
    return error is None


CATCHING = (
    *(with_except, with_broad_except_further_up, with_except_that_may_raise_again, with_suppress),
    *(with_decorator, with_context_manager, with_generator_on_an_exit_stack, with_future),
)
