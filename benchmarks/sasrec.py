"""Print SASRec's validation score by CPU time, until early stopping or the time limit.

    python benchmarks/sasrec.py --dataset=amazon-beauty --seconds=7200 [--OPTION=VALUE ...]

The last line has the time that its best epoch needed. The test is scored only with --test.
"""

import argparse
import time

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.models.building import build_model
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import get_trainer_class, resolve_options
from recbole_kgil.resources import configure_compute

DEFAULTS = {
    "dataset": "amazon-beauty",
    "valid_metric": "NDCG@10",
    "topk": [10],
    "threads": 1,
    "show_progress": False,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=7200, help="the limit in CPU seconds")
    parser.add_argument("--test", action="store_true", help="score the best epoch on the test")
    args, flags = parser.parse_known_args()
    settings = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
    options = resolve_options((), DEFAULTS | settings | {"model": "SASRec"})
    config, splits = KGILConfig(options), load_data(options).splits
    start, seconds_by_epoch = time.process_time(), {}

    def report_validation(epoch, score):
        seconds_by_epoch[epoch] = elapsed = time.process_time() - start
        print(f"{epoch}\t{elapsed:.0f}\t{score:.4f}", flush=True)
        if elapsed * (1 + options.eval_step / epoch) > args.seconds:
            trainer.stopping_step = -1  # the next validation would exceed the limit

    print(f"epoch\tCPU seconds\tvalid {options.selection_metric}")
    with configure_compute(options.threads):
        dataset = KGDataset(config, splits)
        trainer = get_trainer_class("SASRec")(config, build_model(config, dataset))
        trainer.train_on_splits(splits, report_validation, dataset)
        if args.test:
            print("test", trainer.evaluate_test_split(splits))
    best = trainer.progress.best_epoch
    converged = trainer.progress.validations_without_improvement > options.stopping_step
    stop_reason = "early stopping" if converged else "time limit"
    print(
        f"Best epoch {best} after {seconds_by_epoch[best]:.0f} s; ended by {stop_reason}:",
        trainer.best_valid_result,
    )


if __name__ == "__main__":
    main()
