"""`Lazaretto`: settings in, and all the parts wired to one Celery app."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from celery import Celery, current_app
from celery.local import Proxy

from lazaretto import settings
from lazaretto.errors import UsageError
from lazaretto.model.events import OnPoison
from lazaretto.operations.jobs import Jobs
from lazaretto.operations.reviews import Reviews
from lazaretto.quarantine.queue import Quarantine
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import Cost, ExceptionTypes, Governance, split_job_options
from lazaretto.tasks.services import Services
from lazaretto.worker.main.boot import install
from lazaretto.worker.task import JobTask, register

P = ParamSpec("P")
R = TypeVar("R")

JobFunction = Callable[Concatenate[Job, P], R]


_instances: "weakref.WeakSet[Lazaretto]" = weakref.WeakSet()
_shared: list[tuple[Callable[..., Any], dict[str, Any]]] = []


class Lazaretto:
    """Gives a Celery app jobs, and every worker of that app a supervisor.

    An argument wins over `app.conf.lazaretto_<name>`, which wins over `LAZARETTO_<NAME>`. They are
    read when first needed, so the app may be configured after this.
    """

    def __init__(
        self,
        app: Celery,
        *,
        store: str | None = None,
        redis_url: str | None = None,
        lease_seconds: float | None = None,
        retry_backoff_seconds: float | None = None,
        retention: str | float | timedelta | None = None,
        webhook_url: str | None = None,
    ) -> None:
        if hasattr(app, "lazaretto"):
            raise UsageError("This app has a Lazaretto already. Import that one.")
        self.app = app
        self._arguments = {
            "store": store,
            "redis_url": redis_url,
            "lease_seconds": lease_seconds,
            "retry_backoff_seconds": retry_backoff_seconds,
            "retention": retention,
            "webhook_url": webhook_url,
        }
        app.lazaretto = self
        install(app, lambda: self._services)
        _instances.add(self)
        for fn, options in _shared:
            self.job(**options)(fn)

    @property
    def _settings(self) -> settings.Settings:
        return settings.resolve(self._arguments, self.app.conf)

    @cached_property
    def _services(self) -> Services:
        return Services(self._settings, self.app)

    @property
    def jobs(self) -> Jobs:
        """Every job in the store: list, show, pause, resume, cancel, fork and audit."""
        return Jobs(self._services)

    @property
    def quarantine(self) -> Quarantine:
        """The parked jobs: list, show and release."""
        return Quarantine(self._services)

    @property
    def reviews(self) -> Reviews:
        """What jobs are waiting to hear from a person: list and answer."""
        return Reviews(self._services)

    @overload
    def job(self, fn: JobFunction[P, R], /) -> JobTask[P, R]: ...

    @overload
    def job(
        self,
        *,
        max_attempts: int = 3,
        on_poison: OnPoison = "park",
        max_poisoned: int | str = 10,
        transient: ExceptionTypes = (),
        retry_for: float | timedelta = 3600,
        unit_timeout: float | timedelta | None = None,
        unit_memory: int | str | None = None,
        escalate_to: str | None = None,
        checkpoint: Literal["each", "auto"] = "each",
        checkpoint_after: Cost = ...,
        cost: Cost = ...,
        idempotent: bool = True,
        exclusive: bool | Callable[..., object] = False,
        on_conflict: Literal["wait", "skip"] = "wait",
        version: str | None = None,
        governance: Governance | None = None,
        max_cost_usd: float | None = None,
        redact: Sequence[str] | Callable[[str], str] = (),
        **task_options: Any,
    ) -> Callable[[JobFunction[P, R]], JobTask[P, R]]: ...

    def job(self, fn: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        """Make `fn(job, ...)` a Celery task that resumes at its next unit after any crash.

        Options that are not Lazaretto's, such as `name` and `queue`, go on to `app.task`.
        """

        def decorate(fn: Callable[..., Any]) -> Any:
            ours, celerys = split_job_options(fn.__name__, options)
            return register(self.app, Definition(fn, ours), lambda: self._services, celerys)

        return decorate(fn) if fn else decorate


@overload
def shared_job(fn: JobFunction[P, R], /) -> JobTask[P, R]: ...


@overload
def shared_job(**options: Any) -> Callable[[JobFunction[P, R]], JobTask[P, R]]: ...


def shared_job(fn: Any = None, /, **options: Any) -> Any:
    """`@lz.job` for a module that cannot import the app: every app with a Lazaretto gets it."""

    def decorate(fn: Callable[..., Any]) -> Any:
        Definition(fn, split_job_options(fn.__name__, options)[0])  # to refuse a mistake at import
        _shared.append((fn, options))
        for lz in [*_instances]:
            lz.job(**options)(fn)

        def of_current_app() -> Any:
            if not hasattr(current_app, "lazaretto"):
                raise UsageError(
                    f"{fn.__name__} is a shared job, and the current Celery app has no Lazaretto. "
                    "Add lz = Lazaretto(app) beside your app, and import that module first."
                )
            name = options.get("name") or current_app.gen_task_name(fn.__name__, fn.__module__)
            return current_app.tasks[name]

        return Proxy(of_current_app)

    return decorate(fn) if fn else decorate
