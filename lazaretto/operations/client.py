"""An operator's view of one store, as Python, the command line and Flower all get it."""

from dataclasses import dataclass, field, replace
from typing import Self

from celery import Celery

from lazaretto.dispatch.channel import Channel
from lazaretto.model.events import Created
from lazaretto.operations.finding import Finder
from lazaretto.operations.jobs import Jobs
from lazaretto.operations.reviews import Reviews
from lazaretto.quarantine.actions import whoever_runs_this
from lazaretto.quarantine.queue import Quarantine
from lazaretto.storage.backends.base import Store
from lazaretto.storage.catalog import Catalog
from lazaretto.tasks.definition import Definitions


@dataclass(frozen=True)
class Client:
    """Makes `Jobs`, `Quarantine` and `Reviews`, each with the parts that it needs.

    Attributes:
        channel: how changes reach the workers.
        definitions: the jobs' code, with which a patch, an output or an answer is checked here.
        who: the name that actions are recorded under.
    """

    catalog: Catalog
    channel: Channel
    definitions: Definitions = field(default_factory=Definitions)
    who: str = field(default_factory=whoever_runs_this)

    @classmethod
    def on_store(cls, store: Store) -> Self:
        """One that has neither Redis, nor a broker, nor any job's code."""
        catalog = Catalog(store)
        return cls(catalog, Channel(catalog))

    def with_code(self, app: Celery) -> Self:
        return replace(self, definitions=Definitions(app))

    def without_redis(self) -> Self:
        return replace(self, channel=Channel(self.catalog))

    def acting_as(self, who: str) -> Self:
        return replace(self, who=who)

    @property
    def jobs(self) -> Jobs:
        return Jobs(self.catalog, self.channel, self.definitions, self.who)

    @property
    def finder(self) -> Finder:
        return Finder(self.catalog, self.channel, self.definitions)

    @property
    def quarantine(self) -> Quarantine:
        return Quarantine(self.catalog, self.channel, self.definitions, self.who)

    @property
    def reviews(self) -> Reviews:
        return Reviews(self.catalog, self.channel, self.definitions, self.who)

    def submit(self, created: Created) -> None:
        """Store a new job, and have it sent to a worker."""
        self.channel.enqueue(created, self.who, self.definitions.version_of(created.task))
