"""Models on a pretend GPU, with PyTorch's checks of what cuSPARSE requires."""

from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import TRIPLETS, build_untrained_model, write_dataset
from pretend_device import DEVICE, PretendDevice, SynchronizationCounter, is_on_device

from recbole_kgil import registry
from recbole_kgil.models.building import build_model
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.scoring.split_views import build_training_log
from recbole_kgil.training.kgil import KGILTrainer
from recbole_kgil.training.proxy import ProxyModel
from recbole_kgil.training.sampling import build_training_loader

OWN_MODELS = [entry.name for entry in registry.BUILT_IN_MODELS if not entry.is_stock]
CASES = [(name, {}) for name in OWN_MODELS if name not in ("Trending", "BuyAgain")]
CASES += [("LightGCN", {"loss": "softmax"}), ("CKAN", {"loss": "softmax"})]
PARALLEL = [("e0", "r1", "a0"), ("a0", "r0", "e0"), ("e2", "r2", "e3")]


def test_the_pretend_device_rejects_what_cuda_rejects():
    with PretendDevice():
        on_host, on_device = torch.arange(3), torch.arange(3, device=DEVICE)
        assert (on_device[on_host] * torch.tensor(2)).device == DEVICE != on_device.cpu().device
        for mistake in (
            lambda: on_host + on_device,
            lambda: on_host[on_device],
            on_device[1:].numpy,
        ):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


def add_timestamps(text, suffix):
    if suffix != "inter":
        return text
    header, *rows = text.splitlines()
    return "\n".join([f"{header}\ttimestamp:float", *(f"{row}\t{n}" for n, row in enumerate(rows))])


@pytest.mark.usefixtures("checked_csr")
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_model_stays_on_its_device(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=2**34))
    data = write_dataset(tmp_path, facts=TRIPLETS + PARALLEL, edit=add_timestamps)
    if "embedding_size" in registry.find_model(name).options.model_fields:
        options = options | {"embedding_size": 16}
    _, config, dataset, splits = build_untrained_model(
        data, model=name, topk=3, use_gpu=False, **options
    )
    config["device"] = DEVICE
    with PretendDevice():
        loader = build_training_loader(config, dataset)
        model = build_model(config, dataset).train()
        assert all(map(is_on_device, model.parameters()))
        for batches, losses in registry.get_trainer_class(name)(config, model).iterate_phases(
            loader, 1
        ):
            for batch in islice(batches, 1):
                loss = sum(losses(batch.to(DEVICE)).values())
                assert loss.device == DEVICE
                loss.backward()
        scorer = build_model_scorer(
            model, config.options, build_training_log(splits, repeatable=False)
        )
        assert np.isfinite(scorer.top_k(scorer.build_histories(np.array([1, 2])), 3)[0]).all()


def test_the_counters_see_transfers_and_synchronizations():
    with PretendDevice() as device, SynchronizationCounter() as counter:
        values = torch.arange(3.0).to(DEVICE)
        values[values > 0].sum().item()
        values[torch.tensor([0])].cpu()
    assert device.transfers == ["to", "__getitem__", "cpu"]
    assert counter.operators == ["index", "_local_scalar_dense"]


@pytest.mark.parametrize("options", [{}, {"kg_attention": "paper", "rank_on": "each"}], ids=str)
def test_a_kgil_step_has_no_transfer_or_synchronization(planted, options):
    settings = planted | options | {"generator_interval": 2, "inv_interval": 2, "step_memory": 1}
    _, config, dataset, _ = build_untrained_model(settings)
    config["device"] = DEVICE
    with PretendDevice() as device:
        loader = build_training_loader(config, dataset)
        trainer = KGILTrainer(config, build_model(config, dataset).train())
        for _ in range(2):  # these fill the caches
            trainer.train_step(next(iter(loader)))
        device.transfers.clear()
        # Importing RecBole's sequential models enables anomaly detection, which reads gradients.
        with torch.autograd.set_detect_anomaly(False), SynchronizationCounter() as counter:
            terms = [trainer.train_step(next(iter(loader))) for _ in range(2)]
    assert {"variance", "generator_variance"} <= {*terms[0], *terms[1]}
    assert (device.transfers, counter.operators) == ([], [])


def test_the_proxy_trains_on_the_device(planted):
    _, config, dataset, splits = build_untrained_model(planted)
    log, loader = build_training_log(splits, False), build_training_loader(config, dataset)
    with PretendDevice() as device:
        proxy = ProxyModel.from_index(log, 16, 0, DEVICE)
        proxy.fit(loader, 0.2)
        assert all(map(is_on_device, proxy.tables))
        device.transfers.clear()
        proxy.fit(loader, 0.1)
        assert device.transfers == []
        assert np.isfinite(proxy.build_ranker(log, 0.5, use_attributes=True).items).all()
