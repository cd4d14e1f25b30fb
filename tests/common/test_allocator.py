import platform

import pytest
from support import python

MEASURE = """
import psutil
from cogformers.common.allocator import each_reusing_memory, reusing_memory

def resident():
    return psutil.Process().memory_info().rss // 2**20

def churn(size=300_000_000):
    block, pinned_above_it = b"x" * size, b"y" * 1_000_000
    return pinned_above_it

start = resident()
with reusing_memory():
    with reusing_memory():
        pinned = churn()
    print(resident() - start)
print(resident() - start)
for pinned in each_reusing_memory(churn() for _ in range(1)):
    print(resident() - start)
churn(700_000_000)
print(resident() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_is_kept_during_our_work_and_given_back_after_it(tmp_path):
    during, *after = map(int, python("-c", MEASURE, cwd=tmp_path).stdout.split())
    assert during > 250 and max(after) < 30
