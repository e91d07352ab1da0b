"""Check and time KGIL on a CUDA device. It prints a line of JSON for each check.

Takes any option of `recbole-kgil`. Without --dataset it uses synthetic data of Last-FM's size. It
exits with status 1 if a check fails, and with status 2 if there is no CUDA device.
"""

import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

import steps
import torch
from harness import ModelSetup, open_trainer

import recbole_kgil
from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.data.synthetic import synthesize

PAPER_FILE = Path(__file__).parents[1] / "properties" / "kgil_paper.yaml"
MAX_GRADIENT_ERROR = 1e-3  # relative to the gradient's norm


def check_gradients(settings):
    """Compare the loss's gradients with those of the CPU kernels, on the same samples."""
    settings = settings | {"hard_negative_share": 0}
    on_cpu, on_gpu = (ModelSetup(settings | {"use_gpu": flag}) for flag in (False, True))
    on_gpu.model.load_state_dict(on_cpu.model.state_dict())
    batch, nodes, gradients = next(iter(on_cpu.loader)), on_cpu.model.sample_nodes(), []
    for model in on_cpu.model, on_gpu.model:
        model.sample_nodes = lambda device=model.device: [ids.to(device) for ids in nodes]
        loss = sum(model.eval().named_losses(batch.to(model.device)).values())
        tables = model.users, model.entities, model.relations
        gradients.append([each.cpu() for each in torch.autograd.grad(loss, tables)])
    error = max(float((b - a).norm() / a.norm()) for a, b in zip(*gradients, strict=True))
    assert error < MAX_GRADIENT_ERROR, f"the relative gradient error is {error}"
    return {"relative_error": error}


def check_synchronization(settings):
    """Take steps, a generator update included, in PyTorch's mode that raises at each wait."""
    with open_trainer(settings) as (trainer, take_step):
        step_count = trainer.model.options.generator_interval
        for mode in "default", "error":  # the first steps fill caches
            torch.cuda.set_sync_debug_mode(mode)
            try:
                for _ in range(step_count):
                    take_step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return {"steps": step_count}


def measure_steps(settings):
    """Time a step beside the same model on torch.sparse."""
    settings = settings | steps.WITHOUT_GENERATOR_UPDATES
    ours, peer = (side(settings, 9)[0] for side in (steps.measure_step, steps.measure_plain_step))
    return {"seconds": ours, "torch_sparse_seconds": peer, "ratio": peer / ours}


def measure_run(settings, config_files=()):
    """Time a whole run after imports, and evaluate the stored run on the CPU."""
    start = time.perf_counter()
    result = recbole_kgil.run(config_files=config_files, **settings)
    seconds = time.perf_counter() - start
    on_cpu = recbole_kgil.evaluate(result.output_dir, use_gpu=False)["test"]
    assert all(abs(on_cpu[name] - value) < 0.003 for name, value in result.test.items())
    return {"seconds": seconds, "best_epoch": result.best_epoch, "valid": result.valid}


def measure_kgilplus_run(settings):
    return measure_run(settings | {"model": "KGILPlus"})


def measure_paper_epoch(settings):
    return measure_run(settings | {"epochs": 1}, [PAPER_FILE])


CHECKS = {
    "gradients": check_gradients,
    "synchronization": check_synchronization,
    "step": measure_steps,
    "run": measure_run,
    "kgilplus": measure_kgilplus_run,
    "paper": measure_paper_epoch,
}


def main():
    parser = CommandParser("", __doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=[*CHECKS])
    args, given = parser.parse_with_options(sys.argv[1:])
    if not torch.cuda.is_available():
        parser.exit(2, "PyTorch finds no CUDA device.\n")
    print(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__}))
    failures = 0
    with tempfile.TemporaryDirectory() as directory:
        settings = {"model": "KGIL", "checkpoint_dir": directory, "show_progress": False} | given
        if "dataset" not in given:
            synthesize("synthetic", directory, users=23_566, items=48_123, items_per_user=55)
            settings |= {"dataset": "synthetic", "data_path": directory}
        for name in args.checks:
            try:
                print(json.dumps({"check": name} | CHECKS[name](settings)), flush=True)
            except Exception:  # the remaining checks still run
                traceback.print_exc()
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
