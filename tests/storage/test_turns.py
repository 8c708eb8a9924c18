"""Random orders of the single requests of jobs that take turns, and of those who tidy up."""

import random
import threading

import pytest

from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.naming import newest_first, number_of, short_hash
from lazaretto.storage.turns import Turns

FOLDER = f"turns/{short_hash('name')}"


def take_as_the_first_release(store, has_ended, job_id):
    while True:
        number = 0
        for last in store.names(FOLDER, limit=1):
            holder = (store.get(f"{FOLDER}/{last}") or b"").decode()
            if holder and not has_ended(holder):
                return None if holder == job_id else holder
            number = number_of(last) or 0
        store.create(f"{FOLDER}/{newest_first(number + 1)}", job_id.encode())


class Interleaving:
    """Lets one thread run at a time, up to its next request. Some are left out for long."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._store = MemoryStore()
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


def take_turns(seed, old_jobs, clearers):
    store = Interleaving(seed)
    ended, running = set(), set()

    def has_ended(job_id):
        store.pause()
        return job_id in ended

    turns = Turns(store, has_ended)

    def take(job_id):
        if int(job_id) < old_jobs:
            return take_as_the_first_release(store, has_ended, job_id)
        return turns.take("name", job_id)

    def job(job_id):
        while rival := take(job_id):
            while not has_ended(rival):
                pass
        running.add(job_id)
        assert take(job_id) is None, "it has lost its turn at a resume"
        assert running == {job_id}
        running.remove(job_id)
        ended.add(job_id)

    def clear():
        for _ in range(4):
            turns.clear(short_hash("name"))

    store.run([*(lambda n=n: job(str(n)) for n in range(4)), *[clear] * clearers])


@pytest.mark.parametrize(("old_jobs", "clearers"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("seeds", [60, pytest.param(600, marks=pytest.mark.long)])
def test_two_jobs_never_have_the_turn_at_once(seeds, old_jobs, clearers):
    for seed in range(seeds):
        take_turns(seed, old_jobs, clearers)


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


def test_a_late_write_of_the_first_release_does_not_take_the_turn_from_its_holder():
    store = MemoryStore()
    turns = Turns(store, lambda job_id: False)
    assert turns.take("name", "holder") is None
    store.create(f"{FOLDER}/{newest_first(8)}", b"late")
    assert (turns.take("name", "holder"), turns.take("name", "late")) == (None, "holder")
