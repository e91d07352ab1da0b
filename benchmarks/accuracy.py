"""Print the mean and standard deviation of a run's metrics over seeds. It takes
any option of `recbole-kgil`.

--vary "use_kg=false n_layers=3" gives a row with those options changed. Repeat it for more
rows; --vary "" changes nothing.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import recbole_kgil
from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.registry import resolve_options


def summarize_metrics(rows):
    """Return dictionaries of numbers as {name: "mean ± standard deviation"}."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    stdev = statistics.stdev if len(rows) > 1 else lambda _: float("nan")
    return {name: f"{statistics.mean(v):.4f} ± {stdev(v):.4f}" for name, v in columns.items()}


def list_seeds(seed_count):
    return range(2020, 2020 + seed_count)


def measure_accuracy(seed_count, options):
    """Train with `seed_count` seeds, and return the summarised metrics, times and selections."""
    with tempfile.TemporaryDirectory() as run_directory:
        settings = options | {"checkpoint_dir": run_directory, "show_progress": False}
        results = [recbole_kgil.run(**settings, seed=seed) for seed in list_seeds(seed_count)]
        without_fold_in = {}
        if getattr(resolve_options(results[0].output_dir / "config.yaml"), "fold_in_valid", False):
            evaluations = [
                recbole_kgil.evaluate(r.output_dir, fold_in_valid=False) for r in results
            ]
            without_fold_in["test_without_fold_in"] = summarize_metrics(
                [scores["test"] for scores in evaluations]
            )
    return without_fold_in | {
        "valid": summarize_metrics([result.valid for result in results]),
        "test": summarize_metrics([result.test for result in results]),
        "seconds": round(statistics.mean(sum(result.seconds.values()) for result in results), 1),
        "peak_memory_mb": results[0].peak_memory_mb,
        "simple_rules": {
            name: summarize_metrics([result.baselines[name] for result in results])
            for name in results[0].baselines
        },
        "settled": [result.settled | {"epoch": result.best_epoch} for result in results],
    }


def main():
    parser = CommandParser("", __doc__)
    parser.add_config_files()
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--vary", action="append", default=[])
    args, options = parser.parse_with_options(sys.argv[1:])
    for variant in args.vary or [""]:
        changes = dict(setting.split("=", 1) for setting in variant.split())
        row = measure_accuracy(args.seeds, options | changes | {"config_files": args.config_files})
        print(json.dumps({"variant": variant} | row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
