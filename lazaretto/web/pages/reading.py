"""The pages that show a job's outputs, result and log whole, and the download of its failures."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lazaretto.formatting import text
from lazaretto.model.records import untagged
from lazaretto.operations.client import Client
from lazaretto.operations.exports.failed_rows import failed_rows
from lazaretto.operations.exports.failures import failed_units
from lazaretto.operations.exports.files import failure_lines, output_lines
from lazaretto.operations.exports.outputs import Lookup, StageOutputs
from lazaretto.operations.reports.log_pages import log_page
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.log.rows import Located
from lazaretto.web.base import Problem
from lazaretto.web.pages.base import LINES_SHOWN, PAGE, Page
from lazaretto.web.pages.downloads import DownloadingPage

# In characters: what a row shows at first, what it opens to, and what a browser can still lay out.
_AT_A_GLANCE = 240
_IN_A_ROW = 20_000
_ON_A_PAGE = 2_000_000
# An output of more bytes is not read for a page of rows.
_LARGEST_READ = 2**20


class Shown(NamedTuple):
    """A value's text, of which the last `left_out` characters are missing."""

    text: str
    left_out: int


class ShownRow(NamedTuple):
    """One unit in the table of outputs."""

    unit: int
    key: str
    # None for an output that is too large to read, whose bytes are `size`.
    glance: Shown | None
    # For one that is longer than a glance.
    opened: Shown | None
    size: int


class Outputs(DownloadingPage):
    """A page of a stage's outputs, the output of one unit, or a file of them."""

    async def get(self, job_id: str) -> None:
        form = self.format("jsonl", "csv")
        name = self.text("stage")

        def open_stage(client: Client) -> StageOutputs:
            log = client.catalog.view(job_id)
            return StageOutputs(log, name or next(iter(log.state.stages), ""))

        if form and not name:
            raise Problem(400, "Name the stage whose outputs are wanted, with stage=.")
        outputs = await self.with_client(open_stage)
        lookup = await self._look_up(outputs) if outputs.is_reached else None
        if form:
            await self._download(outputs, lookup, form)
            return
        if lookup:
            unit = lookup.unit
            value = await self.at_length(lambda: shown(lookup.row()["output"])) if unit else None
            found = {"lookup": lookup, "value": value}
        else:
            found = await self._page(outputs)
        # A job that is at work may be in a stage of which it has stored nothing so far.
        if name and outputs.job.ending and not outputs.is_reached:
            self.set_status(404)
        self.render(
            "lazaretto_outputs.html",
            job=outputs.job,
            outputs=outputs,
            key=self.text("key") or "",
            size=text.size,
            **found,
        )

    async def _look_up(self, outputs: StageOutputs) -> Lookup | None:
        if key := self.text("key"):
            return await self.at_length(partial(outputs.with_key, key))
        if number := self.number("unit"):
            return await self.with_client(lambda _: outputs.with_number(number))
        return None

    async def _page(self, outputs: StageOutputs) -> dict[str, Any]:
        after = self.number("after") or 0
        is_last = self.text("before") == "end"
        before = None if is_last else self.number("before")

        def read(_: Client) -> dict[str, Any]:
            page = None if is_last or before else outputs.page_after(after, PAGE)
            if not (page and page.units):
                page = outputs.page_before(before, PAGE)
            return {"lookup": None, "page": page, "rows": shown_rows(page.units)}

        return await self.with_client(read)

    async def _download(self, outputs: StageOutputs, lookup: Lookup | None, form: str) -> None:
        flat = self.flag("flat")
        rows = await self.at_length(lambda: iter([lookup.row()]) if lookup else outputs.all())
        unit = f"-{lookup.unit.unit}" if lookup and lookup.unit else ""
        name = f"{outputs.job.id[:36]}-{outputs.name[:60]}{unit}"
        await self.download(name, form, output_lines(rows, form, flat=flat))


class Result(DownloadingPage):
    """A job's whole result."""

    async def get(self, job_id: str) -> None:
        form = self.format("json")
        log = await self.with_client(lambda client: client.catalog.view(job_id))
        job = log.state

        def read() -> Any:
            assert job.ending
            return untagged(log.reader.values.read(job.ending.result, job.progressed))

        has_result = job.ending and job.ending.outcome == "succeeded"
        if not form:
            value = await self.at_length(lambda: shown(read())) if has_result else None
            self.render("lazaretto_result.html", job=job, value=value)
        elif has_result:
            whole = await self.at_length(lambda: text.as_json(read()))
            await self.download(f"{job.id[:36]}-result", form, [whole, "\n"])
        else:
            raise Problem(404, f"Job {job.id} has not succeeded, so it has no result.")


class WholeLog(Page):
    """A page of a job's records, with none folded."""

    async def get(self, job_id: str) -> None:
        start = self.number("from") or 1
        end = self.number("to")

        def read(client: Client) -> dict[str, Any]:
            log = client.catalog.view(job_id)
            page = log_page(log, client.definitions, LINES_SHOWN, start=start, end=end)
            return {"job": log.state, "page": page, "lines": page.lines}

        self.render("lazaretto_whole_log.html", **await self.with_client(read))


class Failures(DownloadingPage):
    """The file of `lazaretto failures`, with or without `--rows`."""

    async def get(self, job_id: str) -> None:
        form = self.format("csv", "jsonl")
        stage = self.text("stage")
        log, code = await self.with_client(lambda c: (c.catalog.view(job_id), c.definitions))
        name = log.state.id[:36]
        if not self.flag("rows"):
            units = (unit for unit in failed_units(log, code) if stage in (None, unit.stage))
            await self.download(
                f"{name}-failures", form or "csv", failure_lines(units, form or "csv")
            )
        elif rows := await self.at_length(partial(failed_rows, log, code, stage, form)):
            await self.download(f"{name}-rows", rows.form, [rows.content])
        else:
            raise Problem(404, f"Job {log.state.id} has no failed rows.")


def shown(value: Any, limit: int = _ON_A_PAGE, *, indent: int | None = 2) -> Shown:
    """Return a value for a page: text as it is, with its line breaks, and all else as JSON."""
    whole = value if isinstance(value, str) and value.strip() else text.as_text(value, indent)
    return Shown(text.plain(whole[:limit], lines=True), max(0, len(whole) - limit))


def shown_rows(units: Sequence[Located]) -> list[ShownRow]:
    # The others are in hand, or share an object that is fetched once if they are read in turn.
    apart = [place for place, unit in enumerate(units) if unit.size]
    rows = overlapped(units[0].log.reader.store, _row, [units[n] for n in apart]) if apart else ()
    fetched = dict(zip(apart, rows, strict=True))
    return [fetched.get(place) or _row(unit) for place, unit in enumerate(units)]


def _row(unit: Located) -> ShownRow:
    if unit.size > _LARGEST_READ:
        return ShownRow(unit.unit, unit.key, None, None, unit.size)
    value = untagged(unit.read())
    glance = shown(value, _AT_A_GLANCE, indent=None)
    opened = shown(value, _IN_A_ROW) if glance.left_out else None
    return ShownRow(unit.unit, unit.key, glance, opened, unit.size)
