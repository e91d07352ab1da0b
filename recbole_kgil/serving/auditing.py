"""Each triplet's relevance, for cleaning a knowledge graph."""

import logging
from pathlib import Path

import pandas as pd

from recbole_kgil.files import atomic_write
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.serving import replacing
from recbole_kgil.serving.output import check_table_suffix, write_table

LOW_RELEVANCE_THRESHOLD = 0.1  # a triplet below it counts as `doubtful`
MAX_PLOTTED_RELATIONS = 30  # those with the most triplets

logger = logging.getLogger(__name__)


def _build_relevance_table(scorer: Scorer) -> pd.DataFrame:
    relevance, kind = scorer.get_triplet_scores()
    if kind != "relevance":
        logger.warning(
            "%s has attention weights instead of relevance. They do not separate false triplets"
            " from true ones; the relevance of KGIL and KGILPlus does.",
            scorer.model,
        )
    knowledge = scorer.data.knowledge
    head, relation, tail = knowledge.triplets.T
    return pd.DataFrame(
        {
            "head": knowledge.entities.array[head],
            "relation": knowledge.relations.array[relation],
            "tail": knowledge.entities.array[tail],
            "relevance": relevance,
        }
    )


def audit_triplets(scorer: Scorer, output: Path | None) -> pd.DataFrame:
    """Return each triplet's relevance, and write it to `output` with a summary and a plot."""
    if output is None:
        return _build_relevance_table(scorer)
    check_table_suffix(output)
    summary_path = output.with_stem(f"{output.stem}-relations")
    plot_path = summary_path.with_suffix(".png")
    replacing.check_output_replaceable(output, replacing.AUDIT_HEADER)
    replacing.check_output_replaceable(summary_path, replacing.AUDIT_SUMMARY_HEADER)
    replacing.check_output_replaceable(plot_path, replacing.AUDIT_PLOT_HEADER)
    table = _build_relevance_table(scorer)
    write_table([table], output)
    write_table([summarize_by_relation(table)], summary_path)
    plot_relevance(table, plot_path)
    return table


def summarize_by_relation(table: pd.DataFrame) -> pd.DataFrame:
    """Return each relation's triplet count, mean and median relevance, and `doubtful` count."""
    is_low = table["relevance"] < LOW_RELEVANCE_THRESHOLD
    groups = table.assign(doubtful=is_low).groupby("relation")
    summary = groups.agg(
        triplets=("relevance", "size"),
        mean=("relevance", "mean"),
        median=("relevance", "median"),
        doubtful=("doubtful", "sum"),
    )
    return summary.sort_values("mean", ascending=False).reset_index()


def plot_relevance(table: pd.DataFrame, path: Path) -> None:
    """Write a box plot of relevance by relation to the PNG file `path`."""
    from matplotlib.figure import Figure

    plotted = (
        summarize_by_relation(table)
        .nlargest(MAX_PLOTTED_RELATIONS, "triplets")
        .sort_values("median")
    )
    values = table.groupby("relation")["relevance"]
    figure = Figure(figsize=(9, 1.4 + 0.32 * len(plotted)), layout="constrained")
    axes = figure.subplots()
    samples = [values.get_group(relation) for relation in plotted["relation"]]
    axes.boxplot(samples, orientation="horizontal", whis=(5, 95), showfliers=False)
    labels = [
        f"{name[-44:]} ({count:,})" for name, count in plotted[["relation", "triplets"]].to_numpy()
    ]
    axes.set_yticks(range(1, len(plotted) + 1), labels, parse_math=False)
    axes.axvline(0.5, color="grey", linestyle=":")
    axes.set(xlim=(-0.02, 1.02), xlabel="relevance (quartiles; whiskers at 5% and 95%)")
    axes.set_title("Relevance by relation (number of triplets)")
    with atomic_write(path) as temporary_path:
        figure.savefig(
            temporary_path, format="png", dpi=120, metadata={"Software": "recbole-kgil audit"}
        )
