"""Random orders of the single requests of jobs that take turns, and of those who tidy up."""

import random
import threading

import pytest

from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.naming import newest_first, short_hash
from lazaretto.storage.turns import Turns

FOLDER = f"turns/{short_hash('name')}"


class Interleaving:
    """Lets one thread run at a time, up to its next request. Some are left out for long."""

    def __init__(self, seed, store):
        self._random = random.Random(seed)
        self._store = store
        self._back = threading.Semaphore(0)
        self._gates = {}
        self._errors = []

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def request(*args, **options):
            self.pause()
            return method(*args, **options)

        return request

    def pause(self):
        self._back.release()
        self._gates[threading.current_thread()].acquire()

    def run(self, works):
        def whole(work):
            self._gates[threading.current_thread()].acquire()
            try:
                work()
            except Exception as error:
                self._errors.append(error)
            del self._gates[threading.current_thread()]
            self._back.release()

        for work in works:
            thread = threading.Thread(target=whole, args=(work,), daemon=True)
            self._gates[thread] = threading.Semaphore(0)
            thread.start()
        for _ in range(20_000):
            if self._errors or not self._gates:
                break
            thread = self._random.choice([*self._gates])
            for _ in range(self._random.choice([1, 1, 2, 5, 30])):
                if thread in self._gates:
                    self._gates[thread].release()
                    self._back.acquire()
        assert not self._errors
        assert not self._gates, "they wait for each other"


def take_turns(seed, left_by_0_1):
    """`left_by_0_1` has the jobs whose turns that release has stored, with no bids."""
    stored = MemoryStore()
    for number, job_id in enumerate(left_by_0_1, 1):
        stored.create(f"{FOLDER}/{newest_first(number)}", job_id.encode())
    store = Interleaving(seed, stored)
    ended, running = {*left_by_0_1[:-1]}, {*left_by_0_1[-1:]}

    def has_ended(job_id):
        store.pause()
        return job_id in ended

    turns = Turns(store, has_ended)

    def job(job_id):
        while rival := turns.take("name", job_id):
            while not has_ended(rival):
                pass
        running.add(job_id)
        assert turns.take("name", job_id) is None, "it has lost its turn at a resume"
        assert running == {job_id}
        running.remove(job_id)
        ended.add(job_id)

    def clear():
        for _ in range(4):
            turns.clear(short_hash("name"))

    store.run([*(lambda n=n: job(str(n)) for n in range(4)), clear, clear])


@pytest.mark.parametrize("left_by_0_1", [[], ["ended", "0"]])
@pytest.mark.parametrize("seeds", [60, pytest.param(600, marks=pytest.mark.long)])
def test_two_jobs_never_have_the_turn_at_once(seeds, left_by_0_1):
    for seed in range(seeds):
        take_turns(seed, left_by_0_1)


def test_a_name_that_is_used_for_ever_keeps_two_keys():
    store, ended = MemoryStore(), set()
    for number in range(2500):
        store.create(f"{FOLDER}/{newest_first(number + 1)}", b"old")
    ended.add("old")
    turns = Turns(store, ended.__contains__)
    for job_id in "abcde":
        assert turns.take("name", job_id) is None
        assert turns.take("name", "other") == job_id
        ended.add(job_id)
    assert len(store.names(FOLDER)) == 2
