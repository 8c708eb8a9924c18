"""Listing and searching all the jobs of a store, as the command line and the pages show them."""

from lazaretto.dispatch.channel import Channel
from lazaretto.dispatch.reader import Found
from lazaretto.model.search import Listed, Search
from lazaretto.model.summary import ENDINGS
from lazaretto.operations.reports import JobRow, result_of
from lazaretto.storage.catalog import Catalog
from lazaretto.tasks.definition import Definitions


class Finder:
    """Lists and searches jobs, and gives each as a `JobRow`."""

    def __init__(self, catalog: Catalog, channel: Channel, definitions: Definitions) -> None:
        self._catalog = catalog
        self._channel = channel
        self._definitions = definitions

    def find(
        self, search: Search, offset: int = 0, limit: int | None = None, *, hurry: bool = False
    ) -> Found[JobRow]:
        """Return one page. With `hurry`, answer soon, and say in `notice` what may be missing."""
        reader = self._channel.reader()
        found = reader.find(search, self._definitions.get, offset, limit, hurry=hurry)
        return Found([*map(_row, found.jobs)], found.has_more, found.total, found.notice)

    def with_results(self, jobs: list[JobRow]) -> list[JobRow]:
        """Fill in the results that are too large or too secret for a row, from the jobs' logs."""
        lacking = (j.id for j in jobs if j.state in ENDINGS and "result" not in j.model_fields_set)
        results = {log.state.id: result_of(log) for log in self._catalog.views(lacking)}
        return [
            job.model_copy(update={"result": results[job.id]}) if job.id in results else job
            for job in jobs
        ]


def _row(row: Listed) -> JobRow:
    job, details = row
    progress = details.progress or job.progress
    return JobRow(
        id=job.id,
        task=job.task,
        args=details.args,
        kwargs=details.kwargs,
        state=job.state,
        units_done=progress.units_done,
        skipped=details.skipped or job.skipped,
        progress=progress,
        created_at=job.created_at,
        updated_at=job.updated_at,
        **({"result": details.result} if details.has_result else {}),
    )
