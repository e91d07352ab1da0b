"""Training the gated reranker's networks in PyTorch."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from recbole_kgil.errors import TrainingError
from recbole_kgil.nn.adam import Adam
from recbole_kgil.scoring.csr import build_row_pointers, gather_row_indices
from recbole_kgil.scoring.reranker import LabelledCandidates, TrainingSetup
from recbole_kgil.scoring.rerankers.inputs import Batch, sample_batch

CANDIDATES_PER_BATCH = 4096
MAX_EPOCHS = {"random": 12, "sequence": 6, "time": 5}  # more would overfit the folds
WARM_UP_SHARE = 0.2  # of the steps
PRIOR_SCALE = 4.0
BASE_SCALE = 10.0  # the base weight must adapt faster than the gates, or they collapse to 0

logger = logging.getLogger(__name__)


class GateNetworks(nn.Module):
    """The gate and prior networks, on standardised inputs."""

    mean: Tensor
    scale: Tensor

    def __init__(self, sample: Tensor, feature_count: int, hidden_size: int) -> None:
        super().__init__()
        deviation = sample.std(0, correction=0)
        self.register_buffer("mean", sample.mean(0))
        self.register_buffer("scale", (deviation > 0) / deviation.clamp(min=0.1))
        self.feature_count, self.context = feature_count, slice(2 * feature_count + 1, None)
        gate_sizes = sample.shape[1], hidden_size, hidden_size // 2, feature_count
        prior_sizes = sample[:, self.context].shape[1], hidden_size // 2, 1
        self.gates = nn.ModuleList(map(nn.Linear, gate_sizes, gate_sizes[1:]))
        self.prior = nn.ModuleList(map(nn.Linear, prior_sizes, prior_sizes[1:]))
        self.log_base_weight = nn.Parameter(torch.tensor(-0.5 / BASE_SCALE))
        with torch.no_grad():
            [*self.gates.parameters()][-1].sub_(2)  # the output bias
            [*self.prior.parameters()][-1].add_(1)

    def _fold_standardization(self, network: nn.ModuleList, columns: slice) -> list[list[Tensor]]:
        """Return each layer's weight and bias, for inputs that are not standardised."""
        first_weight, first_bias, *others = network.parameters()
        weight = first_weight * self.scale[columns]
        layers = [[weight, first_bias - weight @ self.mean[columns]]]
        return layers + [[*others[index : index + 2]] for index in range(0, len(others), 2)]

    def _apply_network(self, network: nn.ModuleList, columns: slice, inputs: Tensor) -> Tensor:
        x, (*hidden, last) = inputs[:, columns], self._fold_standardization(network, columns)
        for weight, bias in hidden:
            x = linear(x, weight, bias).relu_()
        return softplus(linear(x, *last))

    @property
    def base_weight(self) -> Tensor:
        return (BASE_SCALE * self.log_base_weight).exp() + 0.02

    def forward(self, inputs: Tensor, base: Tensor) -> Tensor:
        gates = self._apply_network(self.gates, slice(None), inputs)
        prior = PRIOR_SCALE * self._apply_network(self.prior, self.context, inputs)[:, 0]
        return self.base_weight * base + prior + (gates * inputs[:, : self.feature_count]).sum(1)

    def compute_loss(self, batch: Sequence[Tensor]) -> Tensor:
        """Return the mean cross-entropy of a softmax over each user's candidates."""
        inputs, base, labels, importance_weight, sizes, row = batch
        logits, zeros = self(inputs, base), base.new_zeros(len(sizes), 3)
        peaks = zeros[:, 0].scatter_reduce(0, row, logits.detach(), "amax", include_self=False)
        logits = logits - peaks[row]
        terms = torch.stack([logits.exp() * importance_weight, labels, labels * logits], 1)
        partition, label_sum, target_logits = zeros.index_add(0, row, terms).T
        return (label_sum * partition.log() - target_logits).mean()

    @torch.no_grad()
    def export_parameters(self) -> tuple[list[list[ndarray]], list[list[ndarray]], float, float]:
        """Return the gate layers, the prior layers and their gains, relative to the base score."""
        gates, prior = (
            [
                [tensor.detach().cpu().numpy() for tensor in layer]
                for layer in self._fold_standardization(network, columns)
            ]
            for network, columns in ((self.gates, slice(None)), (self.prior, self.context))
        )
        gain = 1 / float(self.base_weight)
        return gates, prior, gain, PRIOR_SCALE * gain


def _build_batches(
    blocks: Sequence[Batch], random: np.random.Generator, device: str
) -> list[list[Tensor]]:
    """Return batches of about equal size on `device`, each with users of every fold."""
    *columns, sizes = map(np.concatenate, zip(*blocks, strict=True))
    ptr, batches = build_row_pointers(sizes), []
    batch_count = min(ptr[-1] // CANDIDATES_PER_BATCH + 1, len(sizes))
    for users in np.array_split(random.permutation(len(sizes)), batch_count):
        entries, row = gather_row_indices(ptr, users)[1], np.arange(len(users)).repeat(sizes[users])
        arrays = [*(column[entries] for column in columns), sizes[users], row]
        batches.append([torch.from_numpy(array).to(device) for array in arrays])
    return batches


def fit_networks(
    examples: Iterable[LabelledCandidates], setup: TrainingSetup
) -> tuple[list[list[ndarray]], list[list[ndarray]], float, float]:
    """Fit the networks, and return `GateNetworks.export_parameters`.

    Raises:
        TrainingError: The loss is not finite.
    """
    settings, scales = setup.settings, setup.feature_scales
    random = np.random.default_rng(setup.seed)
    blocks = [sample_batch(block, scales, settings["negatives"], random) for block in examples]
    if not setup.task.predicts_future:  # hiding items shifts the per-user means, so omit them
        for block in blocks:
            block.inputs[:, len(scales) : 2 * len(scales) + 1] = 0
    batches = _build_batches(blocks, random, setup.device)
    del blocks
    sample = torch.cat([batch[0] for batch in batches[:8]])
    networks = GateNetworks(sample, len(scales), settings["hidden_size"]).to(setup.device)
    optimizer = Adam(
        networks.parameters(),
        settings["learning_rate"],
        weight_decay=settings["weight_decay"],
        decoupled_weight_decay=True,
    )
    epoch_count = settings["max_epochs"] or MAX_EPOCHS[setup.task.key]
    order = np.concatenate([random.permutation(len(batches)) for _ in range(epoch_count)])
    order, losses = order[: setup.max_steps], []
    for step, index in enumerate(order):
        progress = (step + 0.5) / len(order)
        schedule = min(progress / WARM_UP_SHARE, 1, 2 - 2 * progress)
        optimizer.param_groups[0]["lr"] = settings["learning_rate"] * schedule
        loss = networks.compute_loss(batches[index])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    final_loss = float(torch.stack(losses[-max(len(order) // 10, 1) :]).mean())
    if not np.isfinite(final_loss):
        raise TrainingError(
            f"The reranker's loss became {final_loss}. Lower its step size, as in"
            f" --channel_options='{{gated: {{learning_rate: {settings['learning_rate'] / 4:g}}}}}'."
        )
    logger.info("Reranker loss %.4g after %d steps", final_loss, len(order))
    return networks.export_parameters()
