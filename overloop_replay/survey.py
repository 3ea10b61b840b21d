"""Reads many sessions, on all cores if they are large, and counts each request in only one of them."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from overloop import digest
from overloop_replay.summary import PricedSession

if TYPE_CHECKING:
    from collections.abc import Iterator

    from overloop import Config
    from overloop_replay.history import SessionFiles
    from overloop_replay.summary import Summary, Sums

BYTES_FOR_A_PROCESS = 24 << 20  # Less is read in about the time that it takes to start one.
MOST_PROCESSES = 61  # Windows can wait for no more.
JOBS_IN_A_BATCH = 4
CLAIMS_AT_ONCE = 5000  # Compared in one pass, which bounds the memory.


@dataclass
class Assignment:
    """One session to read, less the requests before `since` and those whose places in it are counted `elsewhere`."""

    session: SessionFiles
    config: Config
    since: float
    elsewhere: array[int] = field(default_factory=lambda: array("Q"))

    def run(self) -> PricedSession:
        """Read, replay and price the session."""
        return PricedSession(self.session, self.config, self.since, frozenset(self.elsewhere))


class Reading:
    """What came of a job, packed small, since all are held until it is known which are forks."""

    def __init__(self, job: Assignment) -> None:
        priced = job.run()
        sums = priced.sums()
        summary = priced.summary(sums)
        self.packed = zlib.compress(pickle.dumps((summary, sums)), 1)
        self.claims = array(
            "Q"
        )  # For each request that may have copies: (its mark, its context, its tokens, its place)
        for place, turn in enumerate(priced.playback.turns.values()):
            request = turn.request
            if request.shared_as and turn.counted:
                self.claims.extend((int(digest(request.shared_as), 16), request.size, request.tokens.total, place))
        opening = priced.playback.opening
        self.age = (opening.time if opening else 0.0, summary.last)  # A fork is begun later, or at least ends later.

    def unpack(self) -> tuple[Summary, Sums]:
        """Return the session's summary and sums."""
        summary, sums = pickle.loads(zlib.decompress(self.packed))
        return summary, sums


def copies_in(readings: list[Reading]) -> dict[int, array[int]]:
    """Return the places of the requests that each reading must give up.

    A request counts where it is largest, or else where it came first. Requests with one mark and contexts of different
    sizes are no copies: they have a gateway that gives every answer one id.
    """
    copies: dict[int, array[int]] = defaultdict(lambda: array("Q"))
    passes = 1 + sum(len(reading.claims) for reading in readings) // 4 // CLAIMS_AT_ONCE
    shares = [array("Q") for _ in range(passes)]
    for index in sorted(range(len(readings)), key=lambda index: readings[index].age):
        for claim in zip(*[iter(readings[index].claims)] * 4):
            shares[claim[0] % passes].extend((*claim, index))
    for share in shares:
        owners: dict[int, dict[int, int]] = {}  # By mark and by context: the reading that counts the request.
        for mark, context, _, place, index in sorted(zip(*[iter(share)] * 5), key=lambda claim: -claim[2]):
            by_context = owners.setdefault(mark, {})
            known = context or next(iter(by_context), 0)
            if by_context.setdefault(known, index) != index:
                copies[index].append(place)
    return copies


def cores() -> int:
    """Count the cores that this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processes_for(jobs: list[Assignment]) -> int:
    """Choose how many processes share the jobs."""
    if not jobs or jobs[0].config.similarity == "model":  # Each process would load the model.
        return 1
    size = sum(status.st_size for job in jobs for status in job.session.statuses())
    return min(cores(), len(jobs), size // BYTES_FOR_A_PROCESS, MOST_PROCESSES)


def start_worker() -> None:
    """Leave Ctrl+C to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_rarely()


def collect_rarely() -> None:
    """Parsing makes many objects and no cycles, so the collector's usual pace only wastes time."""
    gc.set_threshold(20_000)


def in_processes(jobs: list[Assignment], processes: int) -> Iterator[Reading]:
    """Yield the jobs' readings in order. Stop early if the system will not run the processes."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    try:
        pool = ProcessPoolExecutor(processes, initializer=start_worker)
    except (OSError, NotImplementedError, ImportError):
        return
    try:
        batch = max(1, min(JOBS_IN_A_BATCH, len(jobs) // (4 * processes)))
        yield from pool.map(Reading, jobs, chunksize=batch)
    except (OSError, BrokenExecutor):
        return
    finally:
        pool.shutdown(cancel_futures=True)


def read_all(jobs: list[Assignment]) -> list[Reading]:
    """Return the jobs' readings, with a count on the terminal meanwhile."""
    readings: list[Reading] = []

    def keep(reading: Reading) -> None:
        readings.append(reading)
        if sys.stderr.isatty():
            print(f"\rScanning {len(readings):,} of {len(jobs):,}", end="", file=sys.stderr, flush=True)

    processes = processes_for(jobs)
    if processes > 1:
        for reading in in_processes(jobs, processes):
            keep(reading)
    for job in jobs[len(readings) :]:
        keep(Reading(job))
    if readings and sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return readings


def survey(jobs: list[Assignment]) -> Iterator[tuple[Summary, Sums]]:
    """Yield each job's summary and sums. A job whose session holds copies learns which, and is run again."""
    collect_rarely()
    readings = read_all(jobs)
    copies = copies_in(readings)
    for index, claims in copies.items():
        jobs[index].elsewhere = claims
    for index, reading in zip(copies, read_all([jobs[index] for index in copies])):
        readings[index] = reading
    readings.reverse()
    while readings:
        yield readings.pop().unpack()
