"""The shop, with jobs whose results and arguments are large. Set it as a cluster's `module`."""

import gc
import os

import shop
from faults import hold, misbehave, trace

MIB = 2**20


def text_of(job, size, planned=None):
    job.step("wait", misbehave, planned)
    return "x" * size


def length_of(job, text):
    return len(text)


def measure(text, *, name):
    trace("callback", name=name, size=len(text))
    return len(text)


def held():
    trace("held")
    hold()


def build(**given):
    if os.environ.get("SHOP_WITHOUT_GC"):
        gc.disable()
    built = shop.build(**given)
    built.text_of = built.lz.job(text_of)
    built.length_of = built.lz.job(length_of)
    built.measure = built.app.task(shared=False)(measure)
    built.held = built.app.task(shared=False)(held)
    return built
