"""Named loss terms, which stay on the training device until they are read together."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from recbole.data.interaction import Interaction
from torch import Tensor

LossFunction = Callable[[Interaction], dict[str, Tensor]]


def name_loss_terms(name: str, calculate_loss: Callable[[Interaction], Any]) -> LossFunction:
    """Wrap a RecBole loss function, which returns a tensor or a tuple, to return named terms."""

    def compute_terms(batch: Interaction) -> dict[str, Tensor]:
        terms = calculate_loss(batch)
        if isinstance(terms, tuple):
            return {f"{name}_{number}": term.sum() for number, term in enumerate(terms, 1)}
        return {name: terms.sum()}

    return compute_terms


class LossHistory:
    """The mean of each loss term in each epoch that has not been read yet.

    Reading a value from a GPU makes the host wait for it. With full batches an epoch is one step,
    so the trainer reads several epochs at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._epochs: dict[int, tuple[dict[str, Tensor], Counter[str]]] = {}

    def add_step(self, epoch: int, terms: Mapping[str, Tensor]) -> None:
        """Add the detached scalar loss terms of one step of `epoch`."""
        sums, counts = self._epochs.setdefault(epoch, ({}, Counter()))
        for name, value in terms.items():
            sums[name] = sums[name] + value if name in sums else value
            counts[name] += 1

    def compute_means(self, epoch: int) -> dict[str, Tensor]:
        """Return the mean of each term over the steps of `epoch`, on the device."""
        sums, counts = self._epochs.get(epoch, ({}, Counter()))
        return {name: total / counts[name] for name, total in sums.items()}

    def replace_means(self, epoch: int, losses: Any) -> None:
        """Record what `_train_epoch` returned, which a subclass may have changed or computed.

        Args:
            epoch: The epoch's number.
            losses: A number, a tuple of numbers, or None, as in RecBole.
        """
        values = losses if isinstance(losses, tuple) else [] if losses is None else [losses]
        names = [*self._epochs.get(epoch, ({}, None))[0]]
        if len(names) != len(values):
            names = [f"loss_{number}" for number in range(1, len(values) + 1)]
        self._epochs[epoch] = dict(zip(names, values, strict=True)), Counter(names)

    def pop_epochs(self) -> dict[int, dict[str, Tensor]]:
        """Remove all epochs, and return their means on the CPU, copied in one transfer."""
        means = {epoch: self.compute_means(epoch) for epoch in self._epochs}
        self._epochs.clear()
        scalars = [
            torch.as_tensor(value, dtype=torch.float32, device=self.device).detach().reshape(())
            for terms in means.values()
            for value in terms.values()
        ]
        values = iter(torch.stack(scalars).cpu() if scalars else ())
        return {epoch: {name: next(values) for name in terms} for epoch, terms in means.items()}
