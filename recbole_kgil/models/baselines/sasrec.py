"""RecBole's SASRec (Kang and McAuley, 2018), with one pass for all positions of a sequence."""

from collections.abc import Iterator

import numpy as np
import torch
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender import sasrec
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.models.baselines.sequential import (
    SequentialAdapter,
    pad_sequences,
    sample_targets,
)
from recbole_kgil.scoring.csr import Csr

MAX_LOGIT = 70.0  # the fused softmax does not subtract the maximum


def build_windows(events: Csr, length: int) -> Tensor:
    """Split each user's events, from the end, into rows of at most `length` + 1.

    Rows overlap by one event, so every event but a user's first follows an input exactly once.
    """
    counts = -(-np.maximum(events.degree - 1, 0) // length)
    user = np.arange(events.n_rows).repeat(counts)
    index_from_end = np.arange(len(user)) - (counts.cumsum() - counts)[user]
    stop = events.ptr[user + 1] - index_from_end * length
    return pad_sequences(events.col, np.maximum(stop - length - 1, events.ptr[user]), stop)


def _group_by_length(sequences: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices of rows of similar length, and those rows without their shared padding."""
    lengths = sequences.count_nonzero(1).clamp(min=1)
    groups = lengths.log2().ceil()
    for group in groups.unique():
        rows = (groups == group).nonzero()[:, 0]
        yield rows, sequences[rows, : int(lengths[rows].max())]


class SASRec(SequentialAdapter, sasrec.SASRec):
    """RecBole encodes each prefix of a sequence separately, padded to the full length. Attention
    is causal, so one pass over the sequence gives the same loss at all of its positions.
    """

    def encode_positions(self, sequences: Tensor) -> Tensor:
        """Return RecBole's `forward` at every position: (rows, length) -> (rows, length, d)"""
        positions = self.position_embedding.weight[: sequences.shape[1]]
        inputs = self.dropout(self.LayerNorm(self.item_embedding(sequences) + positions))
        return self.trm_encoder(inputs, self.get_attention_mask(sequences))[-1]

    def named_losses(self, batch: Interaction) -> dict[str, Tensor]:
        """Return the cross-entropy over all items, for each target in the batch's windows."""
        state_parts, target_parts = [], []
        for rows, windows in _group_by_length(batch["window"]):
            is_target = batch["is_target"][rows, 1 : windows.shape[1]]
            state_parts.append(self.encode_positions(windows[:, :-1])[is_target])
            target_parts.append(windows[:, 1:][is_target])
        states, targets = torch.cat(state_parts), torch.cat(target_parts)
        items = self.item_embedding.weight
        if states.norm(dim=1).max() * items.norm(dim=1).max() > MAX_LOGIT:
            return {"ranking": self.loss_fct(states @ items.T, targets)}
        weights = states.new_full((len(states),), 1 / len(states))
        partition = ops.compute_log_partition(states[:, None], items[None, :, None], weights, 1.0)
        return {"ranking": partition[0] - (states * self.item_embedding(targets)).sum(1).mean()}

    def _iterate_batches(self) -> Iterator[Interaction]:
        events = self.training_events
        flags = np.bincount(sample_targets(events), minlength=len(events.col))
        windows = build_windows(events, self.max_seq_length)
        is_target = build_windows(events._replace(col=flags), self.max_seq_length).bool()
        target_counts = is_target[:, 1:].sum(1)
        order = torch.randperm(len(windows))
        order = order[target_counts[order] > 0]
        size = self.options.train_batch_size or len(events.col)
        batch_index = (target_counts[order].cumsum(0) - 1) // size
        if len(order):
            for rows in order.split(batch_index.unique_consecutive(return_counts=True)[1].tolist()):
                yield Interaction({"window": windows[rows], "is_target": is_target[rows]})

    def score_sequences(self, batch: Interaction) -> Tensor:
        """Return the scores (rows, items), without encoding the padding that rows share."""
        states = self.item_embedding.weight.new_empty(len(batch), self.hidden_size)
        for rows, sequences in _group_by_length(batch[self.ITEM_SEQ].to(self.device)):
            states[rows] = self(sequences, sequences.count_nonzero(1).clamp(min=1))
        return states @ self.item_embedding.weight.T
