"""Importing this makes a process SIGKILL itself after the nth write about the job `die-n-x`.

Writes are counted across processes, so each job meets one death, at a point of its own.
"""

import os
import re
import signal

import redis
import shop

from lazaretto.storage.backends.s3 import S3Store

WRITES = {"SET", "SETEX", "ZADD", "ZREM", "HSET", "HDEL", "SADD", "SREM", "LPUSH", "DEL", "EVALSHA"}


def wrote(text):
    is_main = os.getpid() == FIRST and os.environ["SHOP_DYING"] == "worker"
    if (found := re.search(r"die-(\d+)-x", text)) and not is_main:
        with open(shop.folder() / found[0], "ab", buffering=0) as file:
            file.write(b".")
            if file.tell() == int(found[1]):
                shop.trace("died", job=found[0], after=text[:80])
                os.kill(os.getpid(), signal.SIGKILL)


def counted(owner, name, describe):
    original = getattr(owner, name)

    def method(self, *args, **kwargs):
        text = describe(self, *args)
        result = original(self, *args, **kwargs)
        wrote(text)
        return result

    setattr(owner, name, method)


def commands(*each):
    return " ".join(str(args) for args in each if args[0] in WRITES and ":leases" not in str(args))


FIRST = os.getpid()
counted(S3Store, "create", lambda store, key, data: key)
counted(S3Store, "delete", lambda store, *keys: " ".join(keys))
counted(redis.Redis, "execute_command", lambda client, *args: commands(args))
counted(redis.client.Pipeline, "execute", lambda p, *_: commands(*(c[0] for c in p.command_stack)))
