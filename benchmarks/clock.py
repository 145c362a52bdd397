"""Measuring time and memory."""

import itertools
import resource
import statistics
import sys
import time

import jax


def timed(function, *arguments):
    began = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began


def in_turns(calls, seconds):
    """The times of each call, over at least three rounds and about so many seconds in all."""
    times, deadline = {name: [] for name in calls}, time.perf_counter() + seconds
    for done in itertools.count():
        if done >= 3 and time.perf_counter() > deadline:
            return times
        for name, call in calls.items():
            times[name].append(timed(call))


def ratio(times, baseline):
    """The median over the rounds, so that a slow spell of the machine hits both sides alike."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
