"""Time each case beside its peer, one measurement after the other, each in a new process."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from recbole_kgil import KGILError  # isort: skip  (first, since it configures PyTorch)

from cases import CASES, OPTIONAL_CASES
from synthetic_sets import write_synthetic_set

from recbole_kgil.resources import configure_compute, get_peak_memory_mb

_cached_measurements = {}  # several cases share a measurement


def run_measurement(measure, settings):
    """Return the seconds, values and memory of `measure`, under a run's allocator settings.

    A measurement whose work is done by another process returns that process's `memory_mb`.
    """
    with configure_compute():
        seconds, values = measure(settings)
    return seconds, values, values.pop("memory_mb", get_peak_memory_mb())


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def get_measurement(measure, settings):
    """Return the cached result of `measure`, and run it first if there is none."""
    if (key := (measure, str(sorted(settings.items())))) not in _cached_measurements:
        call_in_new_process(write_synthetic_set, settings["dataset"], settings["data_path"])
        _cached_measurements[key] = call_in_new_process(run_measurement, measure, settings)
    return _cached_measurements[key]


def run_case(name, dataset, data_path, work_directory):
    """Return the result row of one case. `dataset`, if given, replaces the case's own."""
    case = CASES[name]
    settings = {"dataset": dataset or case.dataset, "data_path": data_path} | case.settings
    settings |= {"use_gpu": False, "show_progress": False, "checkpoint_dir": work_directory}
    seconds, values, memory_mb = get_measurement(case.measure, settings)
    row = {"case": name, "dataset": settings["dataset"], "seconds": seconds}
    row |= {"memory_mb": memory_mb, "values": values, "agrees": not values.get("failures")}
    if case.measure_peer:
        peer = get_measurement(case.measure_peer, settings | case.peer_settings)
        row |= dict(zip(("peer_seconds", "peer_values", "peer_memory_mb"), peer, strict=True))
        row |= {"peer": case.peer, "time_ratio": seconds / row["peer_seconds"]}
    if case.tolerance is not None:
        shared_keys = values.keys() & row["peer_values"].keys()
        differences = (abs(values[key] - row["peer_values"][key]) for key in shared_keys)
        row["difference"] = float(max(differences))
        row["agrees"] = row["difference"] <= case.tolerance
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"of {', '.join(CASES)}; by default all but {', '.join(OPTIONAL_CASES)}"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=names)
    parser.add_argument("--dataset", help="replaces each case's own data set")
    parser.add_argument("--data_path", default="dataset_atomic", help="also gets synthetic sets")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each case")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        for name in args.cases or [name for name in CASES if name not in OPTIONAL_CASES]:
            try:
                rows.append(run_case(name, args.dataset, args.data_path, work_directory))
            except KGILError as error:
                parser.exit(2, f"error: {error}\n")
            print(json.dumps(rows[-1]), flush=True)
            if args.output:
                args.output.write_text(json.dumps(rows, indent=2) + "\n")
    return 0 if all(row["agrees"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
