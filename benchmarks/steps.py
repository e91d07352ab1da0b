"""Benchmark sides that time one training step."""

from itertools import count

import floor
import torch
from harness import ModelSetup, measure_time, open_trainer
from plain import PlainKGIL
from stock import build_stock_model

CYCLE_LENGTH = 4  # steps in each timing; with KGIL's defaults, one of them has invariance losses
WITHOUT_GENERATOR_UPDATES = {"generator_interval": 10**9}


def _measure_cycles(take_step, warm_ups, repeats):
    """Return the seconds per step, and the first step's loss."""

    def take_cycle():
        losses = [take_step()["loss"] for _ in range(CYCLE_LENGTH)]
        float(losses[-1])  # waits for a GPU
        return {"loss": float(losses[0])}

    seconds, values = measure_time(take_cycle, warm_ups, repeats)
    return seconds / CYCLE_LENGTH, values


def measure_step(settings, repeats=3):
    with open_trainer(settings) as (_, take_step):
        return _measure_cycles(take_step, 1, repeats)


def measure_step_and_floor(settings):
    with open_trainer(settings | WITHOUT_GENERATOR_UPDATES) as (trainer, take_step):
        seconds, values = _measure_cycles(take_step, 1, 3)
        rate = floor.measure_bandwidth()
    uncached, cached = floor.count_step_bytes(trainer.model)
    floors = {"floor_seconds": uncached / rate, "perfect_cache_floor_seconds": cached / rate}
    return seconds, values | floors | {"gigabytes_per_second": rate / 1e9}


def _build_torch_step(parameters, setup, compute_loss):
    optimizer = torch.optim.Adam(parameters, setup.config["learning_rate"], fused=True)

    def take_step():
        loss = compute_loss(next(iter(setup.loader)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach()}

    return take_step


def measure_plain_step(settings, repeats=3):
    setup = ModelSetup(settings)
    peer, model, steps = PlainKGIL(setup.model), setup.model, count()

    def compute_loss(batch):
        model.step_index = next(steps)
        return peer.compute_loss(batch[model.NEG_ITEM_ID])

    take_step = _build_torch_step(model.get_model_parameters(), setup, compute_loss)
    return _measure_cycles(take_step, 1, repeats)


def measure_stock_step(settings):
    setup = ModelSetup(settings)
    model = build_stock_model(setup.model, setup.config, setup.dataset).train()
    return _measure_cycles(_build_torch_step(model.parameters(), setup, model.calculate_loss), 1, 1)
