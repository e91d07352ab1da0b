"""The explanation of one score, as a table with external ids and display names."""

import pandas as pd

from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.scoring.attribute_index import format_relation
from recbole_kgil.scoring.channel import Path
from recbole_kgil.serving.handler import RequestHandler
from recbole_kgil.serving.ids import IdResolver, WarningCallback
from recbole_kgil.serving.query import ExplainQuery

COLUMNS = ["part", "value", "had", "had_name", "had_relation", "entity", "entity_name", "relation"]


class Explanation(pd.DataFrame):
    """A table with one row for each path or other part of a score.

    The columns are `part`, `value`, `had`, `had_name`, `had_relation`, `entity`, `entity_name` and
    `relation`. The properties are also in `attrs`.

    Example:
        >>> explanation = shop.explain("ada", "b16")
        >>> explanation.reason, explanation.score, explanation["value"].sum()
    """

    @property
    def score(self) -> float:
        """The item's score for this user."""
        return self.attrs["score"]

    @property
    def reason(self) -> str:
        """One sentence for the user, from the largest contribution."""
        return self.attrs["reason"]

    @property
    def lifts(self) -> dict[str, float]:
        """Each part's value minus its mean over the user's candidates, largest first."""
        return self.attrs["lifts"]

    @property
    def exact(self) -> bool:
        """Whether the values add up to the score. Otherwise they are attention weights."""
        return self.attrs["values_are"] == "contributions"


def _describe_node(knowledge: Knowledge, index: int | None) -> tuple[str | None, str | None]:
    if index is None:
        return None, None
    return knowledge.get_node_id(index), knowledge.get_node_name(index)


def _describe_relation(knowledge: Knowledge, index: int | None) -> str | None:
    return None if index is None else format_relation(knowledge, index)


def _build_row(knowledge: Knowledge, path: Path) -> list[object]:
    return [
        path.part,
        float(path.value),
        *_describe_node(knowledge, path.had),
        _describe_relation(knowledge, path.had_relation),
        *_describe_node(knowledge, path.entity),
        _describe_relation(knowledge, path.relation),
    ]


def build_explanation(
    handler: RequestHandler, query: ExplainQuery, warn: WarningCallback
) -> Explanation:
    """Explain the score that `recommend` gives the query's item, with the stored boosts.

    Raises:
        DataError: The item is unknown.
        OptionError: The model has no explanations.
    """
    scorer = handler.scorer
    knowledge = scorer.data.knowledge
    item = int(IdResolver("error", warn)(handler.items, [query.item], "item")[0])
    result = scorer.explain_score(handler.build_histories(query.user_query, warn), item)
    ordered = sorted(result.paths, key=lambda path: -path.value)
    paths = [path for path in ordered if path.had is not None]
    rows = paths[: query.top]
    if result.exact and len(paths) > query.top:
        rows.append(Path("other_paths", sum(path.value for path in paths[query.top :])))
    rows += [path for path in ordered if path.had is None]
    descriptions = result.descriptions | {"other_paths": "all other paths"}
    boosts = handler.rule_compiler.stored.boosts
    boost = 0.0 if boosts is None else float(boosts[item])
    if boost and result.exact:
        rows.append(Path("boost", boost))
        descriptions["boost"] = "the boosts of the run's rules"
    table = Explanation([_build_row(knowledge, path) for path in rows], columns=COLUMNS)
    lifts = sorted(result.lifts.items(), key=lambda lift: -lift[1])
    table.attrs = {
        "model": scorer.model,
        "user": handler.get_list_keys(query.user_query)[0],
        "item": query.item,
        "item_name": knowledge.get_node_name(item),
        "score": float(result.score) + boost,
        "values_are": "contributions" if result.exact else "attention weights",
        "reason": result.reason,
        "lifts": {part: float(lift) for part, lift in lifts},
        "descriptions": descriptions,
    }
    return table
