"""The words that a command on a page begins with, so that it reaches the store that is shown."""

import shlex

import click
from celery import Celery

# In the `meta` of click's context: those words, if it is `lazaretto` that has started Flower.
COMMAND = "lazaretto.command"


def command_for(app: Celery) -> str:
    """On Flower's own thread, which is still inside the command that started it."""
    if not (context := click.get_current_context(silent=True)):
        return "lazaretto"
    if COMMAND in context.meta:
        return str(context.meta[COMMAND])
    target = context.find_root().params.get("app")
    # With the plugin, an app that has no `Lazaretto` will do for Flower, but not for our `-A`.
    if isinstance(target, str) and hasattr(app, "lazaretto"):
        return f"lazaretto -A {shlex.quote(target)}"
    return "lazaretto"
