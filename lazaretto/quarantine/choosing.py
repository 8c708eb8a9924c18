"""Which of a job's entries an operator means."""

from dataclasses import dataclass

from lazaretto.errors import Refused
from lazaretto.evidence.masking import Masker
from lazaretto.model.events import Verb
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.advice import pick


@dataclass(frozen=True)
class Choice:
    """The `unit=`, `stage=` and `token=` of one call."""

    unit: int | None = None
    stage: str | None = None
    token: str | None = None

    def matches(self, entry: QuarantineEntry) -> bool:
        pairs = (self.unit, entry.unit), (self.stage, entry.stage), (self.token, entry.token)
        return all(wanted in (None, found) for wanted, found in pairs)

    def matching(self, job: JobState, entries: list[QuarantineEntry]) -> list[QuarantineEntry]:
        """The entries that match. Raises `Refused` if there is none."""
        found = [*filter(self.matches, entries)]
        if found:
            return found
        if not entries:
            raise Refused(f"Job {job.id} is {job.name}, and not in quarantine.{last_action(job)}")
        now = f"Job {job.id} is in quarantine for {_places(entries)}."
        if self.token:
            raise Refused(f"The entry that you saw has changed or gone.{last_action(job)} {now}")
        raise Refused(f"There is no such entry. {now} Pick one with --unit and --stage.")

    def one(self, job: JobState, entries: list[QuarantineEntry]) -> QuarantineEntry:
        chosen = self.matching(job, entries)
        if self.unit is None:  # A parked entry comes before a deferred or skipped one.
            chosen = [entry for entry in chosen if entry.status == "parked"] or chosen
        # Shards that are parked by the same thing, such as a set-up, are taken in turn.
        if len({(entry.job_id, entry.place.id) for entry in chosen}) > 1:
            raise Refused(
                f"Job {job.id} is in quarantine for {_places(chosen)}. Pick one with --unit and "
                f"--stage, as in: {pick(chosen[0])}"
            )
        return chosen[0]


def meant_for(action: Verb, entries: list[QuarantineEntry]) -> list[QuarantineEntry]:
    """Those of a selection that `action` suits: a skipped unit is only dismissed."""
    found = [entry for entry in entries if (entry.status == "skipped") == (action == "dismiss")]
    if action in ("cancel", "restart"):  # once a job
        return [*{entry.job_id: entry for entry in found}.values()]
    return found


def _places(entries: list[QuarantineEntry]) -> str:
    more = [f"and {len(entries) - 10} more"] if len(entries) > 10 else []
    return "; ".join([Masker().text(str(entry.place)) for entry in entries[:10]] + more)


def last_action(job: JobState) -> str:
    return f" The last action on it: {job.last_action}." if job.last_action else ""
