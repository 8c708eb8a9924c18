"""An operator's view of one store, as Python, the command line and Flower all get it."""

from dataclasses import replace
from typing import Self

from celery import Celery

from lazaretto.dispatch.channel import Channel
from lazaretto.model.events import Created
from lazaretto.operations.jobs import Jobs
from lazaretto.operations.reviews.questions import Reviews
from lazaretto.quarantine.actions import Operator
from lazaretto.quarantine.queue import Quarantine
from lazaretto.storage.backends.base import Store
from lazaretto.storage.catalog import Catalog
from lazaretto.tasks.definition import Definitions


class Client(Operator):
    """Gives `Jobs`, `Quarantine` and `Reviews` for one store."""

    @classmethod
    def on_store(cls, store: Store) -> Self:
        """Return a client that has neither Redis, nor a broker, nor any job's code."""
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
        return Jobs(self)

    @property
    def quarantine(self) -> Quarantine:
        return Quarantine(self)

    @property
    def reviews(self) -> Reviews:
        return Reviews(self)

    def submit(self, created: Created) -> None:
        """Store a new job, and have it sent to a worker."""
        self.channel.enqueue(created, self.who, self.definitions.version_of(created.task))
