"""For tests that write a job's log by hand."""

from lazaretto.model import events as ev

PARKING = ev.Failure(
    place=ev.Place(part="code"),
    cause="exit",
    evidence=ev.Evidence(detail=""),
    fingerprint="f",
    verdict="park",
)
