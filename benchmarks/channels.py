"""Print KGILPlus's metrics when it is trained without each channel, and without the KG.

Takes any option of `recbole-kgil`.
"""

import json
import sys

from accuracy import measure_accuracy

from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.registry import resolve_options
from recbole_kgil.scoring.channels import CHANNELS
from recbole_kgil.scoring.split_views import build_training_log


def main():
    parser = CommandParser("", __doc__)
    parser.add_argument("--seeds", type=int, default=1)
    args, settings = parser.parse_with_options(sys.argv[1:])
    options = resolve_options((), settings := settings | {"model": "KGILPlus"})
    splits = load_data(options).splits
    log = build_training_log(splits, splits.repeatable)
    names = [
        name for name, channel in CHANNELS.items() if channel.settings_for(log, True) is not None
    ]
    variants = {"nothing": {}, "the KG": {"use_kg": False}}
    variants |= {name: {"channels": [other for other in names if other != name]} for name in names}
    for name, changes in variants.items():
        metrics = measure_accuracy(args.seeds, settings | changes)
        row = {"without": name, "valid": metrics["valid"], "test": metrics["test"]}
        print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
