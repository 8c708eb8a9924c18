"""What is different in a process that gevent has patched. Gevent is never imported."""

import asyncio
import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary


def are_in_use() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def unpatched(module: str, name: str) -> Any:
    """A function of the standard library as it was, for work on a real thread."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(sys.modules[module], name)


@cache
def give_each_its_own_event_loop() -> None:
    """asyncio allows one running loop for each real thread, and all greenlets share one thread.

    So while one job awaited a unit, no other could, and Django would refuse their queries.
    """
    greenlet = sys.modules["greenlet"]
    hub = sys.modules["gevent"].get_hub()
    loops: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def owner(each: Any) -> Any:
        # A library such as SQLAlchemy runs greenlets of its own inside a coroutine.
        while each is not hub and each.parent not in (None, hub):
            each = each.parent
        return each

    def on_switch(event: str, pair: tuple[Any, Any]) -> None:
        origin, target = map(owner, pair)
        if origin is not target:
            if running := asyncio._get_running_loop():
                loops[origin] = running
            asyncio._set_running_loop(loops.pop(target, None))
        if earlier:
            earlier(event, pair)

    earlier = greenlet.settrace(on_switch)
