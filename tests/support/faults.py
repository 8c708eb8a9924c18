"""The ways in which a test can have a unit go wrong, in a real worker.

    cluster.start(5, {3: fault(segfault, times=1)})  # unit 3 of 5 crashes once

A test and its workers share a folder. Workers add to a trace there, and the test sets flags.
"""

import ctypes
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from billiard.connection import Connection
from redis import Redis

from lazaretto import Fail, Poison, RetryLater, current_unit


def fault(action, *, times=None, after_flag=None, with_subprocess=False, **options):
    """`action`, a function of this module, as JSON data that can be a job's argument.

    Args:
        times: how often the unit does it. By default, until the test sets the flag "fixed".
        after_flag: the unit first waits for the test to set this flag.
        with_subprocess: the unit first starts a process that runs for minutes.
        **options: for `action`.
    """
    return {
        "action": action.__name__,
        "options": options,
        "times": times,
        "after_flag": after_flag,
        "with_subprocess": with_subprocess,
    }


def misbehave(planned, traced=None, **facts):
    """Do what `fault` has returned. None does nothing.

    `traced` and `facts` are for `trace`. They are written after the call has been counted, since a
    test may kill this process as soon as it sees them.
    """
    is_due = planned and not is_set("fixed")
    is_due = is_due and not (planned["times"] and _count_call() > planned["times"])
    if traced:
        trace(traced, **facts)
    if not is_due:
        return
    if planned["with_subprocess"]:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        trace("subprocess", child=child.pid)
    if planned["after_flag"]:
        hold(planned["after_flag"])
    globals()[planned["action"]](**planned["options"])


def _count_call():
    unit = current_unit()
    counter = folder() / f"count-{(unit.batch or [unit])[0].idempotency_key}"
    with counter.open("ab") as file:
        file.write(b".")
    return counter.stat().st_size


def folder():
    return Path(os.environ["SHOP_FOLDER"])


def trace(what, **facts):
    line = json.dumps({"what": what, "pid": os.getpid(), "at": time.time(), **facts}) + "\n"
    with open(folder() / "trace", "a") as file:
        file.write(line)


def is_set(flag):
    return (folder() / f"flag-{flag}").exists()


# Units that take too long or too much.


def hold(until="go"):
    while not is_set(until):
        time.sleep(0.02)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def sleep_long():
    time.sleep(300)


def fill_page_cache(mib):
    with tempfile.TemporaryFile(dir="/var/tmp") as file:  # /tmp may be in memory
        for _ in range(mib):
            file.write(bytes(2**20))
        file.flush()
        time.sleep(1)


def hog_memory():
    blocks = []
    for _ in range(60):
        blocks.append(b"x" * 2**24)
        time.sleep(0.02)
    time.sleep(60)


# Units that end their process.


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def overflow_the_stack(depth=200):
    """So deep that a dump of its stack is cut off."""
    return overflow_the_stack(depth - 1) if depth else segfault()


def log_and_segfault():
    for number in range(100):
        logging.getLogger("shop").warning("line %d, via https://ann:hunter22@example.org", number)
    segfault()


def sys_exit():
    sys.exit(7)


def hard_exit():
    os._exit(9)


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def kill_worker():
    os.killpg(0, signal.SIGKILL)


# Units that raise.


def value_error():
    raise ValueError("bad input")


def key_error():
    raise KeyError("other bug")


def connection_error():
    raise ConnectionError("provider is down")


def memory_error():
    raise MemoryError


def poison():
    raise Poison("hopeless")


def poison_and_cut_off_the_report(redis_url):
    """The pool reports a parked job in two writes. The worker loses its broker between them."""
    send = Connection._send

    def send_and_cut(connection, data):
        send(connection, data)
        if len(data) == 4:  # the report's length
            Connection._send = send
            time.sleep(0.3)
            Redis.from_url(redis_url).client_kill_filter(_type="normal")
            time.sleep(0.3)
            trace("cut off")

    Connection._send = send_and_cut
    poison()


def give_up():
    raise Fail("give up")


def retry_later(seconds=0.2):
    raise RetryLater(after=seconds)
