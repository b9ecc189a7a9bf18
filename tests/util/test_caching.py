import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from cutstan._util.caching import cached_property

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class LazyValue:
    compute: object

    @cached_property
    def value(self):
        return self.compute()


@contextmanager
def block_thread_in_property():
    """Yields an instance whose `value` another thread is computing, and that thread's future."""
    entered, released = threading.Event(), threading.Event()

    def compute():
        if not entered.is_set():
            entered.set()
            released.wait(2 * TIMEOUT_SECONDS)
        return object()

    instance = LazyValue(compute)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: instance.value)
        try:
            assert entered.wait(TIMEOUT_SECONDS)
            yield instance, future
        finally:
            released.set()


def test_value_is_computed_once_per_instance():
    first, second = LazyValue(object), LazyValue(object)
    assert first.value is first.value
    assert first.value is not second.value


def test_concurrent_threads_get_the_same_value():
    with block_thread_in_property() as (instance, future):
        value = instance.value
        assert not future.done()
    assert future.result() is value


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_reads_a_property_that_another_thread_is_computing():
    with block_thread_in_property() as (instance, _):
        child = multiprocessing.get_context("fork").Process(target=lambda: instance.value)
        child.start()
        child.join(TIMEOUT_SECONDS)
        exit_code = child.exitcode
        child.kill()
        child.join()
    assert exit_code == 0
