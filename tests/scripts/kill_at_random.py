"""Run a command again and again in new folders, killing it at random and restarting it, until it has died N times.

The command runs in a fork, so that kills fall in its work and not in its imports.
"""

import logging
import os
import random
import signal
import sys
import time
from itertools import count

import cogformers.classification.metrics
import cogformers.train.study.runner  # noqa: F401
from cogformers.cli.app import run

wanted, earliest, arguments = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]
logging.disable()
random.seed(0)


def finishes(folder, within):
    if not (child := os.fork()):
        run([*arguments, "--output", folder])
        os._exit(0)
    deadline = time.monotonic() + within
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            assert status == 0
            return True
        time.sleep(0.002)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return False


start = time.monotonic()
assert finishes("undisturbed", 600)
whole, kills = time.monotonic() - start, 0
for number in count():
    while not finishes(
        f"killed-{number}", whole * random.uniform(earliest, 0.7 + earliest / 4) if kills < wanted else 600
    ):
        kills += 1
    if kills >= wanted:
        break
