"""Published test scores, each with the data and the protocol under which it was measured."""

from typing import NamedTuple

from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.options.data import DataOptions

_AT_20 = ("recall@20", "ndcg@20")
# Table 2 of the KGIL paper: Last-FM, Yelp2018 and MIND.
_PAPER = {
    "BPR": (0.0715, 0.0637, 0.0625, 0.0388, 0.0384, 0.0253),
    "NeuMF": (0.0699, 0.0615, 0.0631, 0.0390, 0.0308, 0.0237),
    "GCMC": (0.0709, 0.0631, 0.0659, 0.0410, 0.0386, 0.0261),
    "LightGCN": (0.0738, 0.0647, 0.0661, 0.0415, 0.0408, 0.0266),
    "SGL": (0.0879, 0.0775, 0.0684, 0.0431, 0.0416, 0.0272),
    "CKE": (0.0732, 0.0630, 0.0651, 0.0414, 0.0387, 0.0247),
    "KTUP": (0.0783, 0.0681, 0.0640, 0.0420, 0.0362, 0.0302),
    "RippleNet": (0.0791, 0.0684, 0.0664, 0.0428, 0.0372, 0.0283),
    "CKAN": (0.0812, 0.0660, 0.0622, 0.0389, 0.0361, 0.0275),
    "KGNNLS": (0.0880, 0.0642, 0.0637, 0.0402, 0.0395, 0.0302),
    "KGAT": (0.0873, 0.0744, 0.0712, 0.0443, 0.0340, 0.0287),
    "KGIN": (0.0900, 0.0779, 0.0736, 0.0482, 0.0380, 0.0293),
    "MCCLK": (0.0671, 0.0603, 0.0630, 0.0397, 0.0327, 0.0194),
    "KGCL": (0.0896, 0.0806, 0.0738, 0.0487, 0.0351, 0.0221),
    "KGRec": (0.0936, 0.0805, 0.0741, 0.0482, 0.0419, 0.0306),
    "KGIL": (0.0942, 0.0817, 0.0745, 0.0498, 0.0417, 0.0310),
}


class PublishedScores(NamedTuple):
    """Published test scores on one data set. A model's tuple may omit trailing metrics."""

    source: str
    counts: dict[str, int]  # that distinguish this data from other data sets of its name
    metrics: tuple[str, ...]
    scores: dict[str, tuple[float, ...]]
    protocol: str | None = None  # None if the splits do not overlap, so both are equivalent
    pairs: int | None = None  # in all splits


def _read_paper_column(column: int, users: int, pairs: int | None = None) -> PublishedScores:
    scores = {model: row[2 * column : 2 * column + 2] for model, row in _PAPER.items()}
    source = "the KGIL paper's Table 2"
    return PublishedScores(source, {"users": users}, _AT_20, scores, "published", pairs)


PUBLISHED_SCORES = {
    "lastfm": _read_paper_column(0, 23_566, 1_712_638),
    "yelp2018": _read_paper_column(1, 45_919),
    "mind": _read_paper_column(2, 99_999),  # one of the paper's 100,000 users has no item
    "amazon-book": PublishedScores(
        "the KGAT paper", {"users": 70_679}, _AT_20, {"KGAT": (0.1489,)}, "published"
    ),
    "ifashion": PublishedScores(
        "the tables of DiffKG, KRDN and IntentAwareRS, and KGIN's log",
        {"users": 114_737, "test": 400_583},
        _AT_20,
        {
            "KGAT": (0.0957, 0.0577),
            "LightGCN": (0.1058, 0.0652),
            "KGCL": (0.1146, 0.0719),
            "KGIN": (0.1147, 0.0716),
            "EASE": (0.1197, 0.0766),
            "ItemKNN": (0.1229, 0.0800),
            "KRDN": (0.1372, 0.0879),
        },
        pairs=1_781_093,
    ),
    "lastfm-2k": PublishedScores(
        "others' tables for LightKG's split",
        {"users": 1872, "train": 17_350, "test": 1916},
        ("recall@10",),
        {
            "KGRec": (0.2560,),
            "KGAT": (0.2583,),
            "LightGCN": (0.2695,),
            "MCCLK": (0.2699,),
            "KGIN": (0.2727,),
        },
    ),
}

# Recall@20 and NDCG@20 from other publications than those above, under the published protocol.
OTHER_SCORES: dict[str, dict[str, tuple[float, ...]]] = {
    "lastfm": {
        "DiffKG": (0.0980, 0.0911),
        "KRDN": (0.1023, 0.0946),
        "KUCNet": (0.1205, 0.1072),
        "ChebyCF": (0.1199, 0.1101),
        "EditKG": (0.1212, 0.1095),
    },
    "yelp2018": {"KRDN": (0.0842, 0.0544), "EditKG": (0.0854, 0.0564)},
    "mind": {"DiffKG": (0.0615, 0.0389)},
    "amazon-book": {"KUCNet": (0.1724, 0.0973)},
    "ifashion": {"DiffKG": (0.1234, 0.0773)},
}
OTHER_SOURCES = (
    "DiffKG and ChebyCF are from their authors' tables, and KUCNet from its authors' logs. KRDN,"
    " EditKG and KGIN's NDCG on iFashion are quoted second-hand, from other papers' tables."
)


def find_published_scores(options: DataOptions, data: LoadedDataset) -> PublishedScores | None:
    """Return the published scores for `data`, or None if its counts or its protocol differ."""
    published = PUBLISHED_SCORES.get(options.dataset)
    if published is None or options.include_new_items or options.val_interval:
        return None
    counts = data.counts
    pair_count = counts["train"] + counts["valid"] + counts["test"]
    same_data = published.counts.items() <= counts.items() and published.pairs in (None, pair_count)
    uses_order = data.splits.task.predicts_future  # no published model does
    same_protocol = published.protocol in (None, options.protocol) and not uses_order
    return published if same_data and same_protocol else None
