"""Tests that need a CUDA device. They compare it with the CPU kernels."""

import pytest
import torch
from helpers import ROOT, build_untrained_model
from short_runs import build_contract_attributes

import recbole_kgil
from recbole_kgil import registry
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.training.sampling import build_training_loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", [entry.name for entry in registry.BUILT_IN_MODELS])
def test_a_model_learns_on_the_gpu_and_serves_without_it(name, tmp_path):
    contract = build_contract_attributes(name)
    shape = {"users": 200, "items": 100, "items_per_user": 24, "items_per_attribute": 10}
    synthesize("small", tmp_path, useful_relations=1, **shape | contract.get("data", {}))
    settings = {"model": name, "dataset": "small", "data_path": tmp_path, "topk": 10}
    settings |= contract["options"] | {"show_progress": False}
    on_gpu, on_cpu = (recbole_kgil.run(**settings, use_gpu=flag) for flag in (True, False))
    assert "on cuda" in (on_gpu.output_dir / "run.log").read_text()
    assert on_gpu.test["recall@10"] >= 0.8 * on_cpu.test["recall@10"]  # other random numbers
    again = recbole_kgil.evaluate(on_gpu.output_dir, use_gpu=False)
    assert again["test"] == pytest.approx(on_gpu.test, abs=0.003)
    assert len(recbole_kgil.recommend(on_gpu.output_dir, k=3)) == 3 * 200


@pytest.mark.parametrize("paper", [False, True])
def test_kgil_has_the_cpus_losses_and_gradients(planted, paper):
    settings = planted | {"hard_negative_share": 0}
    if paper:
        settings = registry.resolve_options(ROOT / "properties" / "kgil_paper.yaml").dump_settings()
        settings |= {key: planted[key] for key in ("dataset", "data_path", "embedding_size")}
    on_cpu, config, dataset, _ = build_untrained_model(settings, use_gpu=False)
    on_gpu = build_untrained_model(settings, use_gpu=True)[0]
    on_gpu.load_state_dict(on_cpu.state_dict())
    batch, outcomes = next(iter(build_training_loader(config, dataset))), []
    nodes = on_cpu.sample_nodes()
    for model in on_cpu, on_gpu:
        model.sample_nodes = lambda device=model.device: [ids.to(device) for ids in nodes]
        losses = model.eval().named_losses(batch.to(model.device))
        gradients = torch.autograd.grad(sum(losses.values()), [*model.get_model_parameters()])
        outcomes.append([*losses.values(), *gradients])
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-3, check_device=False)


def test_a_run_restores_the_cuda_random_state(planted):
    before = torch.cuda.get_rng_state()
    recbole_kgil.run(**planted | {"use_gpu": True})
    assert torch.equal(torch.cuda.get_rng_state(), before)
