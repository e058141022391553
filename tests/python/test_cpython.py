"""CPython's own tests of its process pool, from the installed interpreter, with headlet's executor in that one's place.

Those that docs/python.md lists are expected to fail, and all the others to pass.
"""

import concurrent.futures
import multiprocessing
import pickle
import re
import unittest
from pathlib import Path

import headlet
import pytest
from test import test_concurrent_futures as cpython

CANNOT_APPLY = set(re.findall(r"`(test_\w+)`", Path(__file__).with_name("python.md").read_text()))


class ProcessPoolExecutor(headlet.Executor):
    def __init__(self, max_workers=None, mp_context=None, **options):
        super().__init__(max_workers, **options)

    @property
    def _broken(self):
        return self._calls._broken


class Warm(cpython.ExecutorMixin):
    executor_type = ProcessPoolExecutor

    def get_context(self):
        return multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def in_place_of_the_standard_pool(monkeypatch):
    # A subclass, since one test skips itself for the standard pool, which it would hang.
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", type("Pool", (ProcessPoolExecutor,), {}))
    # Some tests run a program that imports the class by its name.
    real = cpython.assert_python_ok
    ours = "from headlet import Executor as ProcessPoolExecutor"
    theirs = "from concurrent.futures import ProcessPoolExecutor"
    monkeypatch.setattr(cpython, "assert_python_ok", lambda flag, code: real(flag, code.replace(theirs, ours)))


def expecting_failure(test):
    def run(self):
        with pytest.raises((AssertionError, AttributeError, SystemExit, pickle.UnpicklingError, unittest.SkipTest)):
            test(self)

    return run


def adopt(tests):
    listed = {name: expecting_failure(getattr(tests, name)) for name in CANNOT_APPLY.intersection(dir(tests))}
    # Not CPython's BaseTestCase, which asserts nothing and waits a minute for threads that pytest refers to.
    return type(f"Test{tests.__name__}", (tests, Warm, unittest.TestCase), {"__module__": __name__, **listed})


TestInitializer = adopt(cpython.InitializerMixin)
TestFailingInitializer = adopt(cpython.FailingInitializerMixin)
TestShutdown = adopt(cpython.ProcessPoolShutdownTest)
TestWait = adopt(cpython.WaitTests)
TestAsCompleted = adopt(cpython.AsCompletedTests)
TestExecutor = adopt(cpython.ProcessPoolExecutorTest)
TestDeadlock = adopt(cpython.ExecutorDeadlockTest)
