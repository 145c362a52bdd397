"""Measuring time and memory."""

import resource
import statistics
import sys
import time

import jax


def timed(function, *arguments):
    began = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began


def in_turns(calls, rounds=3):
    """The median time of each call. They take turns, so that a slow spell hits all alike."""
    times = [{name: timed(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(found[name] for found in times) for name in calls}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
