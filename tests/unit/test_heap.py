"""Each runs in a process of its own, whose heap has no history."""

import platform
import sys

import pytest
from helpers import finish, start

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def megabytes(program):
    start_up = """
import numpy as np, psutil
from oidet.heap import keeping_all_freed_memory
def resident(): return psutil.Process().memory_info().rss >> 20
def work(): np.ones(200 << 20, np.uint8)
"""
    return [int(x) for x in finish(start([sys.executable, "-c", start_up + program])).split()]


def test_freed_memory_is_kept_and_reused_only_inside_the_block():
    before, once, twice, after, later = megabytes("""
print(resident())
with keeping_all_freed_memory():
    work(); print(resident())
    work(); print(resident())
print(resident())
work(); print(resident())""")
    assert once > before + 150 and twice < once + 50
    assert after < before + 50 and later < before + 50


def test_a_loader_worker_does_not_inherit_it():
    before, kept, in_worker = megabytes("""
from oidet.training.loaders import Loader
class Resident(list):
    def __getitem__(self, index): return resident()
print(resident())
with keeping_all_freed_memory():
    work(); print(resident())
    print(*Loader(lambda: Resident([0]), 1, workers=1))
    """)
    assert kept > before + 150 and in_worker < before + 50
