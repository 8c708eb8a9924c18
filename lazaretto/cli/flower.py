"""`lazaretto flower`"""

import os
import shlex
import socket

import click
from celery import Celery

from lazaretto.cli.context import Context, with_context
from lazaretto.cli.output import print_json
from lazaretto.local.home import ENTRY, RunningStack
from lazaretto.local.stack import LOOPBACK


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("flower_options", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--json", "as_json", is_flag=True, help="Print the store's URL as JSON before starting."
)
@with_context
def flower(context: Context, flower_options: tuple[str, ...], as_json: bool) -> None:
    """Start Flower with the Quarantine, Jobs and Reviews pages.

    FLOWER_OPTIONS are Flower's own, such as --port=5555. It listens on 127.0.0.1 unless you give
    --address. Buttons that change a job need a login, such as --basic-auth=USER:PASSWORD, or else
    LAZARETTO_FLOWER_ALLOW_CHANGES=true.
    """
    from celery.bin.base import CLIContext
    from flower.command import flower as stock
    from tornado.options import options

    from lazaretto.web import routes
    from lazaretto.web.pages.base import COMMAND

    client = context.client
    app = context.code().app if context.code_target else Celery()
    routes.install(lambda _: client.with_code(app))
    options.address = LOOPBACK
    if context.target == ENTRY:
        _serve_on_socket_of(RunningStack.of_this_process())
    if as_json:
        print_json({"store": client.catalog.store.url})
    celery = CLIContext(app=app, no_color=False, workdir=None, quiet=False)
    with click.Context(click.Group(), obj=celery) as parent:
        parent.meta[COMMAND] = _command(context)
        stock.invoke(stock.make_context("flower", [*flower_options], parent=parent))


def _serve_on_socket_of(stack: RunningStack) -> None:
    """Have Flower use the socket that its stack listens on. Flower has no option for that."""
    import flower.app

    inherited = socket.socket(fileno=stack.flower_socket)
    inherited.setblocking(False)
    flower.app.bind_sockets = lambda *_, **__: [inherited]


def _command(context: Context) -> str:
    """Return the command that reaches this Flower's store from the folder that it started in."""
    if context.target != ENTRY:
        return context.command
    # Under `dev` and `run`, our own `-A` is the stack's stand-in for the user's app.
    stack = RunningStack.of_this_process()
    if context.home:
        return Context(stack.target).command
    # The app names another store. Without `-A` it is the local one, and its app is remembered.
    if os.environ.get("LAZARETTO_STORE"):
        return f"LAZARETTO_STORE={shlex.quote(stack.store)} lazaretto"
    return "lazaretto"
