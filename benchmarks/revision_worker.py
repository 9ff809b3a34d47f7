"""One revision's side of `benchmarks.revision`. It uses only the public API, so that any release can run it."""

import os
import pickle
import statistics
import sys
import time

import onnx

import onnx_strata

TURN_SECONDS = 0.02


def answer(value):
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.flush()


def processor_seconds():
    return sum(os.times()[:4])


def median_time(session, feeds):
    times, end = [], time.perf_counter() + TURN_SECONDS
    session.run(None, feeds)  # the other build has had the caches
    while (start := time.perf_counter()) < end or not times:
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    folder, options, cflags = pickle.load(sys.stdin.buffer)
    start = processor_seconds()
    program = onnx_strata.compile(folder / "model.onnx", **options)
    session = program.load(cflags)
    feeds = {
        port.name: onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_0/input_{n}.pb"))
        for n, port in enumerate(session.get_inputs())
    }
    answer((processor_seconds() - start, program.summary.arena_bytes, program.summary.weight_bytes))
    while sys.stdin.buffer.peek(1):
        counts = pickle.load(sys.stdin.buffer) == "count"
        answer(session.measure(feeds).instructions if counts else median_time(session, feeds))


if __name__ == "__main__":
    main()
