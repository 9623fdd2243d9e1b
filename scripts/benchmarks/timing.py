"""Timers, repeats, result tables and process setup for all benchmarks. It does not import torch."""

import argparse
import logging
import multiprocessing
import time
import warnings
from statistics import median


class Timer:
    """Measures seconds of `clock` since construction or `start`. The caller synchronizes the device."""

    def __init__(self, clock=time.perf_counter):
        self.clock, self.timestamps = clock, []
        self.start()

    def start(self):
        self.start_time = self.clock()

    def get_elapsed_seconds(self):
        return self.clock() - self.start_time

    def record_timestamp(self, *_):
        """Append the elapsed seconds to `timestamps`. Arguments are ignored, so it works as any hook."""
        self.timestamps.append(self.clock() - self.start_time)


def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_median_seconds(function, *arguments, repeats):
    return median(time_call(function, *arguments) for _ in range(repeats))


def run_alternately(functions, repeats, pass_index=False):
    """Call each of `functions` once per repeat, in order, and return one tuple of results per function.

    With `pass_index=True`, each call receives the index of the repeat.
    """
    results = [
        [function(index) if pass_index else function() for function in functions] for index in range(repeats)
    ]
    return list(zip(*results, strict=True))


def compute_median_ratio(numerators, denominators):
    """Return the median of the per-repeat ratios, which differs from the ratio of the medians."""
    return median(a / b for a, b in zip(numerators, denominators, strict=True))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns):
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def silence_warnings():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def run_in_process(function, *arguments):
    """Call `function` in a spawned process, so that its peak memory is independent of earlier calls."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The process of {function.__name__} exited with code {process.exitcode}.")


def run_measurements(measurements, description):
    """Call the values of `measurements` whose keys are on the command line, or all if there are none."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", choices=list(measurements), help="default: all")
    for name in parser.parse_args().names or measurements:
        measurements[name]()
