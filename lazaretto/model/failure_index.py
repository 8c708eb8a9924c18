"""Finding a job's failed places by kind, without going through thousands of them."""

from collections import defaultdict
from collections.abc import Iterable

from lazaretto.model.parts import PlaceFailures

# By `Place.id`, in the order in which they came.
Shelf = dict[str, PlaceFailures]


class FailureIndex:
    """Worked out from `JobState.failed_places`, which keeps it up to date. It is never stored.

    Attributes:
        outside_units: the places that are not units.
        holding: those that have parked the job.
        unsettled: the units that are to be tried again.
        open: for each stage, the places that it has yet to get past.
        parked: for each stage, its units that are in quarantine.
        without_landmark: for each stage, the units that it has passed, and no done one since.
    """

    def __init__(self, failed_places: Iterable[PlaceFailures]) -> None:
        self.outside_units: Shelf = {}
        self.holding: Shelf = {}
        self.unsettled: Shelf = {}
        self.open: dict[str | None, Shelf] = defaultdict(dict)
        self.parked: dict[str | None, Shelf] = defaultdict(dict)
        self.without_landmark: dict[str | None, Shelf] = defaultdict(dict)
        for failed in failed_places:
            self.update(failed)

    def update(self, failed: PlaceFailures, *, gone: bool = False) -> None:
        """Call this after each change of `failed`."""
        place = failed.place
        is_unit = place.part == "unit"
        shelves = (
            (self.outside_units, not is_unit),
            (self.holding, failed.fate == "park"),
            (self.unsettled, is_unit and not failed.fate),
            (self.open[place.stage], failed.fate in (None, "park") and place.part != "code"),
            (self.parked[place.stage], is_unit and failed.parked_at),
            (self.without_landmark[place.stage], failed.before and not failed.landmark),
        )
        name = place.id
        for shelf, belongs in shelves:
            if belongs and not gone:
                shelf[name] = failed
            else:
                shelf.pop(name, None)
