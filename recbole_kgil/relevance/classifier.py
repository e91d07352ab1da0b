"""A small network that distinguishes the graph's triplets from corrupted ones."""

import torch
from torch import Tensor, nn

from recbole_kgil.graph import KnowledgeGraph
from recbole_kgil.nn.adam import Adam
from recbole_kgil.nn.losses import compute_binary_cross_entropy
from recbole_kgil.nn.mlp import build_mlp
from recbole_kgil.options.run import RunOptions
from recbole_kgil.relevance.agreement import AgreementFeatures

HIDDEN_SIZE = 32
BUCKET_COUNT = 64  # the largest relations each have a bias, and all others share the last
MAX_EXAMPLES = 1 << 16  # triplets to train on, each with a corrupted one
MAX_STEPS = 300
MAX_EPOCHS = 20  # more would overfit a small KG
BATCH_SIZE = 512
INFERENCE_BATCH_SIZE = 1 << 13
LEARNING_RATE = 0.02
MIN_RELEVANCE = 1e-4


class TripletClassifier(nn.Module):
    """An MLP on agreement features. Its logits are 0 until it is trained."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Linear(AgreementFeatures.N_FEATURES, HIDDEN_SIZE)
        self.bucket_bias = nn.Parameter(torch.zeros(BUCKET_COUNT, HIDDEN_SIZE))
        self.output_layers = build_mlp(HIDDEN_SIZE, HIDDEN_SIZE, 1)
        for parameter in self.output_layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, bucket: Tensor) -> Tensor:
        """Return logits (n,) for `features` (n, N_FEATURES) and relation buckets (n,)."""
        hidden = self.input_layer(features) + self.bucket_bias.index_select(0, bucket)
        return self.output_layers(hidden.relu_())[:, 0]


def _bucket_relations(relation: Tensor) -> Tensor:
    rank = torch.bincount(relation).argsort(descending=True, stable=True).argsort()
    return rank.clamp(max=BUCKET_COUNT - 1)[relation]


@torch.enable_grad()
def _fit_classifier(
    agreement: AgreementFeatures, features: Tensor, bucket: Tensor
) -> TripletClassifier:
    device, count = features.device, len(features)
    classifier = TripletClassifier().to(device)
    examples = torch.randint(count, (min(MAX_EXAMPLES, MAX_EPOCHS * count),)).to(device)
    donors = agreement.sample_same_relation(examples)
    is_false = ~agreement.has_attribute(examples, donors)
    examples, donors = examples[is_false], donors[is_false]
    if not len(examples):
        return classifier
    pairs = torch.stack([features[examples], agreement.compute_features(examples, donors)])
    step_count = min(MAX_STEPS, MAX_EPOCHS * count // BATCH_SIZE + 1)
    optimizer = Adam(
        classifier.parameters(), LEARNING_RATE, weight_decay=0.01, decoupled_weight_decay=True
    )
    for step, rows in enumerate(torch.randint(len(examples), (step_count, BATCH_SIZE)).to(device)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        batch = pairs.index_select(1, rows).flatten(0, 1), bucket[examples[rows]].repeat(2)
        compute_binary_cross_entropy(*classifier(*batch).chunk(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return classifier


@torch.no_grad()
def compute_triplet_relevance(
    kg: KnowledgeGraph, item_vectors: Tensor, item_degree: Tensor, options: RunOptions
) -> Tensor:
    """Return the probability that each of `kg.triplets` is real rather than corrupted.

    A corrupted triplet has a random attribute of its relation, and both classes have equal priors.
    Near 1 the data supports the triplet, near 0 it contradicts it, and at 1/2 it is uninformative.

    Args:
        kg: The triplets. The computation runs on their device.
        item_vectors: (items, d), from the interactions alone: vectors that were propagated over
            the KG also agree with its false triplets.
        item_degree: (items,) the number of interactions.
        options: Only `seed` is read.

    Example:
        >>> _, items = compute_spectral_vectors(graph, 64, options.seed)
        >>> relevance = compute_triplet_relevance(kg, items, graph.item_degree, options)
    """
    device, count = kg.triplets.device, len(kg.triplets)
    if not count:
        return torch.zeros(0, device=device)
    with torch.random.fork_rng(devices=[]):  # all random numbers come from the CPU's generator
        torch.default_generator.manual_seed(options.seed)
        agreement = AgreementFeatures(kg, item_vectors, item_degree)
        features = agreement.compute_features(torch.arange(count, device=device))
        bucket = _bucket_relations(agreement.relation)
        classifier = _fit_classifier(agreement, features, bucket)
    size = INFERENCE_BATCH_SIZE
    batches = zip(features.split(size), bucket.split(size), strict=True)
    return torch.cat([classifier(*batch) for batch in batches]).sigmoid().clamp(min=MIN_RELEVANCE)
