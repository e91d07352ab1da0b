"""Measurements of whole commands: training, conversion and updates, and implicit's processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from harness import measure_time
from load import PROGRAM

import recbole_kgil
from recbole_kgil.data.synthetic import SECONDS_PER_DAY, synthesize

# The allocator settings that a run gives itself, as glibc's environment variables.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def run_command(*arguments, **options):
    """Run `recbole-kgil` in a new process, and return its duration in seconds."""
    command = [*PROGRAM, *map(str, arguments), *(f"--{k}={v}" for k, v in options.items())]
    return measure_time(lambda: subprocess.run(command, check=True, capture_output=True), 0, 1)[0]


def get_dataset_directory(settings):
    return Path(settings["data_path"], settings["dataset"])


def warm_up_kernels(settings):
    """Fill the kernel cache with short runs on tiny data, once for each benchmark session."""
    root = Path(settings["checkpoint_dir"], "warm-up")
    for name, days in [] if root.exists() else [("pairs", 0), ("log", 30)]:
        synthesize(name, root, users=100, items=100, days=days)
        options = {"model": "KGILPlus", "epochs": 10, "combiner_steps": 1}
        run_command(dataset=name, data_path=root, output_dir=root / f"run-{name}", **options)


def train_cached_run(settings):
    """Return the directory and the duration of a run. Cases with equal settings share it."""
    config_name = Path(settings.get("config_files", "default")).stem
    name = f"{settings['dataset']}-{settings['model']}-{config_name}"
    directory = Path(settings["checkpoint_dir"], name)
    duration_file = directory.with_suffix(".seconds")
    if not duration_file.exists():
        warm_up_kernels(settings)
        duration_file.write_text(str(run_command(**settings, output_dir=directory)))
    return directory, float(duration_file.read_text())


def measure_run(settings):
    """Time a training command, from its start to its stored run."""
    directory, seconds = train_cached_run(settings)
    result = json.loads((directory / "result.json").read_text())
    return seconds, {
        "recall@20": result["test"]["recall@20"],
        "memory_mb": result["peak_memory_mb"],
        "stage_seconds": result["seconds"],
    }


def measure_run_after_imports(settings):
    """Time a run without its start-up, which would understate a ratio between two sizes."""
    values = measure_run(settings)[1]
    return sum(values["stage_seconds"].values()), values


def measure_csv_to_served_run(settings):
    """Time `convert` on the log as a CSV file, training, and a first `recommend` command."""
    warm_up_kernels(settings)
    prefix = get_dataset_directory(settings) / settings["dataset"]
    with tempfile.TemporaryDirectory(dir=settings["checkpoint_dir"]) as root:
        with open(f"{prefix}.inter") as source, open(log := Path(root, "log.csv"), "w") as target:
            source.readline()
            target.write("user_id,item_id,timestamp\n")
            while chunk := source.read(1 << 24):
                target.write(chunk.replace("\t", ","))
        tables = {"interactions": log, "triplets": f"{prefix}.kg", "links": f"{prefix}.link"}
        converting = run_command("convert", **tables, name="log", data_path=root)
        own = settings | {"dataset": "log", "data_path": root, "checkpoint_dir": root}
        shutil.copytree(Path(settings["checkpoint_dir"], "warm-up"), Path(root, "warm-up"))
        training, values = measure_run(own)
        serving = run_command("recommend", train_cached_run(own)[0], users=0)
    steps = {"convert_seconds": converting, "recommend_seconds": serving}
    return converting + training + serving, values | steps


def measure_update(settings):
    """Time an `update` command with one more day: the log's last day, moved a day later."""
    directory, _ = train_cached_run(settings)
    events = pd.read_csv(get_dataset_directory(settings) / f"{settings['dataset']}.inter", sep="\t")
    events.columns = "user_id", "item_id", "timestamp"
    day = events[events["timestamp"] > events["timestamp"].max() - SECONDS_PER_DAY]
    with tempfile.TemporaryDirectory(dir=settings["checkpoint_dir"]) as root:
        day = day.assign(timestamp=day["timestamp"] + SECONDS_PER_DAY)
        day.to_csv(path := Path(root, "day.csv"), index=False)
        seconds = run_command("update", directory, interactions=path, output_dir=Path(root, "run"))
    return seconds, {"rows": len(day), "memory_mb": None}


def measure_load(settings):
    """Time `load` and the first request."""
    directory, _ = train_cached_run(settings)
    return measure_time(lambda: recbole_kgil.load(directory).recommend("0"), 0, 1)[0], {}


def _run_implicit(peer_name, settings):
    script = Path(__file__).with_name("implicit_peers.py")
    command = [sys.executable, script, peer_name, get_dataset_directory(settings)]
    environment = os.environ | PEER_ALLOCATOR
    seconds, output = measure_time(lambda: subprocess.check_output(command, env=environment), 0, 1)
    return seconds, json.loads(output)


def measure_knn_run(settings):
    """Time implicit's cosine kNN, from its start to its test score."""
    _run_implicit("knn", settings)  # warms the file cache, as our warm-up runs do
    return _run_implicit("knn", settings)


def measure_als_fit(settings):
    """Time the fit of implicit's ALS, without its start-up and reading."""
    values = _run_implicit("als", settings)[1]
    return values["fit_seconds"], values
