"""What every command shares: the store that it works on, and the common options."""

import shlex
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import click

from lazaretto.app import Lazaretto
from lazaretto.cli.output import tell
from lazaretto.errors import ConfigError, LazarettoError
from lazaretto.formatting.text import plain
from lazaretto.local import targets
from lazaretto.local.connection import client_of
from lazaretto.local.home import ENTRY, Home, RunningStack
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import Jobs
from lazaretto.quarantine.queue import Quarantine
from lazaretto.settings import Settings, resolve
from lazaretto.storage.backends.urls import open_store
from lazaretto.tasks.options import LARGEST_PILOT
from lazaretto.values.typed_numbers import parse_typed

F = TypeVar("F", bound=Callable[..., Any])

QUARANTINED_EXIT = 3


class Context:
    """What a command works on, found from `-A`, the environment and the current folder."""

    def __init__(self, target: str | None) -> None:
        self.target = target

    @cached_property
    def _given(self) -> Lazaretto | None:
        return targets.load(self.target) if self.target else None

    @cached_property
    def home(self) -> Home | None:
        """Return the local store, which serves only where no other is set."""
        home = Home.find()
        store = self.settings.store
        # An app that names it as its store has its own broker too.
        return home if not store or (home and store == home.store_url and not self.target) else None

    @cached_property
    def settings(self) -> Settings:
        return self._given._settings if self._given else resolve({}, {})

    @cached_property
    def client(self) -> Client:
        """Return the client of the named app or of the local stack, or else of the store alone."""
        if self.target == ENTRY:
            return client_of(RunningStack.of_this_process())
        if self.home:
            local = self._local_client(self.home)
            return local.with_code(self._given.app) if self._given else local
        if self._given:
            return self._given._client
        return Client.on_store(open_store(self.settings.store_url()))

    def _local_client(self, home: Home) -> Client:
        if stack := home.running_stack():
            try:
                return client_of(stack)
            except LazarettoError as error:  # Its file may be half edited.
                tell(f"Only the store is used, and not the running stack. {error}")
        return Client.on_store(open_store(home.store_url))

    @property
    def code_target(self) -> str | None:
        return self.target or (self.home.recall("target") if self.home else None)

    def code(self) -> Lazaretto:
        """Return the user's app, for commands that need a job's function."""
        if not self.code_target:
            raise ConfigError("This command needs your app. Name it first: lazaretto -A tasks ...")
        return self._given or targets.load(self.code_target)

    def client_with_code(self) -> Client:
        """Return the client with the app's code, if that is known, for actions that run some."""
        return self.client.with_code(self.code().app) if self.code_target else self.client

    @property
    def jobs(self) -> Jobs:
        return self.client.jobs

    @property
    def quarantine(self) -> Quarantine:
        return self.client.quarantine

    @property
    def command(self) -> str:
        """How the user calls us, for the commands that we suggest."""
        return f"lazaretto -A {shlex.quote(self.target)}" if self.target else "lazaretto"

    def tell_if_no_worker(self) -> None:
        """Warn that a job in the local store will not run, unless a stack is up."""
        if self.home and not self.home.has_stack():
            tell(
                "No worker is running here. Start `lazaretto dev`, or repeat the `lazaretto run` "
                "command if that is how you started the job."
            )


with_context = click.make_pass_decorator(Context)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def changing(command: F) -> F:
    """Add the options of a command that changes something."""
    for option in (
        json_option,
        click.option("--dry-run", is_flag=True, help="Check the action, and change nothing."),
        click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation."),
        click.option("--reason", default="", help="Why you do this. It is stored with the action."),
    ):
        command = option(command)
    return command


def _complete_id(context: click.Context, option: click.Parameter, prefix: str) -> list[str]:
    try:
        return Context(context.find_root().params.get("app")).client.catalog.starting_with(
            prefix, 100
        )
    except Exception:  # anything that we printed would land in the user's command line
        return []


def id_argument(*, required: bool = True) -> Callable[[F], F]:
    metavar = "ID" if required else "[ID]"
    return click.argument("job_id", metavar=metavar, required=required, shell_complete=_complete_id)


def parse_arguments(texts: tuple[str, ...]) -> list[Any]:
    """Read each as JSON if it parses, and otherwise as text."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    def parse(text: str) -> Any:
        try:
            return parse_typed(text, parse_constant=refuse)
        except ValueError:
            return text

    return [parse(text) for text in texts]


def pilot_option(about: str) -> Callable[[F], F]:
    return click.option("--pilot", type=click.IntRange(1, LARGEST_PILOT), metavar="N", help=about)


def confirm(question: str, *, yes: bool, needed: bool = False) -> None:
    """Ask at a terminal. In a script go ahead, unless the question is `needed`."""
    if yes:
        return
    if sys.stdin.isatty():
        click.confirm(f"{plain(question)} Go ahead?", abort=True, err=True)
    elif needed:
        raise click.UsageError(
            f"{plain(question)} Add --yes to go ahead, or --dry-run to check it first."
        )
