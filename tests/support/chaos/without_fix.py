"""Taking a fix out of a worker, to show that the checker would have found its fault.

Each scenario has one thing to replace, and what to put in its place.
"""

PATCHES = {
    # The monitor is never told of a job that the main process could not store.
    "sent_by_name_in_an_outage": (
        "lazaretto.worker.ipc.folder.WorkerFolder.report_unstored",
        lambda *args: None,
    ),
    # A worker leaves no sign of life in the store.
    "long_unit_without_redis": (
        "lazaretto.storage.signs_of_life.SignsOfLife.add",
        lambda *args: "nothing",
    ),
    # Every refusal is taken for an outage.
    "result_too_large": ("lazaretto.dispatch.refusals._is_outage", lambda *args: True),
}


def take_out(scenario):
    from unittest.mock import patch  # Only here, since every worker would load it.

    patch(*PATCHES[scenario]).start()
