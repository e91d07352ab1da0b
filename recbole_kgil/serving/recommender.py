"""A saved run, loaded for requests."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recbole_kgil.data.ids import IdMap
from recbole_kgil.errors import OptionError
from recbole_kgil.files import write_text
from recbole_kgil.loading.runs import open_run
from recbole_kgil.options.serving import (
    AudienceParameters,
    ExplainParameters,
    RecommendParameters,
    Unknown,
    declare_parameters,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.serving import auditing, exporting, rendering, replacing
from recbole_kgil.serving.explaining import Explanation, build_explanation
from recbole_kgil.serving.handler import RankedBlock, RequestHandler
from recbole_kgil.serving.ids import (
    Id,
    IdReader,
    Ids,
    ResponseIds,
    WarningCallback,
    restore_id_dtype,
)
from recbole_kgil.serving.output import build_dataframe
from recbole_kgil.serving.query import AudienceQuery, ExplainQuery, RecommendQuery, ScoreQuery
from recbole_kgil.serving.rules import Rules

_RENDERERS = {
    ".json": rendering.render_json,
    ".html": rendering.render_html,
    ".txt": rendering.render_text,
}

logger = logging.getLogger(__name__)


class Recommender:
    """A loaded run, as `load` returns it. It is thread-safe, and usable in a forked child.

    Example:
        >>> shop = recbole_kgil.load("saved/books")
        >>> shop.recommend("ada", k=5)
    """

    def __init__(self, directory: str | Path, threads: int | None = None) -> None:
        self.directory = Path(directory).resolve()  # a symbolic link may be redirected later
        self._run = run = open_run(self.directory, threads=threads)
        self._reader = IdReader(run.conversion, lambda: run.load_serving_scorer().data.event_types)

    def _create_handler(
        self, scorer: Scorer, users: IdMap, build_histories: Callable[[np.ndarray], Histories]
    ) -> RequestHandler:
        if not self._run.is_finished:
            logger.warning("%s is unfinished: using its best model so far.", self.directory)
        integer_kinds = (self._run.conversion or {}).get("integer_ids", ())
        response_ids = ResponseIds(users, scorer.data.items, integer_kinds)
        rules = Rules.from_document(self._run.rules or {})
        return RequestHandler(scorer, users, build_histories, response_ids, rules)

    @cached_property
    def _serving_handler(self) -> RequestHandler:
        scorer = self._run.load_serving_scorer()
        has_held_out_events = len(scorer.data.events) > scorer.trained_events
        if has_held_out_events and not scorer.supports_incremental_update:
            logger.warning(
                "%s does not support incremental updates: it scores from its %d training events,"
                " and only hides the held-out items. To use more, train it with no test split.",
                scorer.model,
                scorer.trained_events,
            )
        return self._create_handler(scorer, scorer.data.users, scorer.build_histories)

    @cached_property
    def _test_handler(self) -> RequestHandler:
        run = self._run
        scorer = run.load_test_scorer()
        return self._create_handler(scorer, run.splits.users, run.build_test_histories)

    def get_handler(self, exclude: str = "all") -> RequestHandler:
        """Return the handler that `exclude` selects, for responses without DataFrames."""
        return self._test_handler if exclude == "history" else self._serving_handler

    def warm_up(self) -> None:
        """Load the kernels and build the indexes that the first request would wait for."""
        data = self._serving_handler.scorer.data
        user = data.users[int(data.events.user[0])] if len(data.events) else ""
        for parameters in (
            {"history": [], "items": data.items[1]},
            {"users": user},
            {"users": user, "exclude": "none", "min_novel_share": 1},
        ):
            list(self._stream_frames(self.build_query(**parameters), logger.debug))

    def build_query(self, /, **parameters: Any) -> RecommendQuery:
        """Validate the parameters of `recommend`, and read their ids as `convert` did."""
        return RecommendQuery.from_keywords(self._reader, **parameters)

    def build_audience_query(self, /, **parameters: Any) -> AudienceQuery:
        """Validate the parameters of `audience`."""
        return AudienceQuery.from_keywords(self._reader, **parameters)

    def build_explain_query(self, /, **parameters: Any) -> ExplainQuery:
        """Validate the parameters of `explain`."""
        return ExplainQuery.from_keywords(self._reader, **parameters)

    def build_score_query(self, /, **parameters: Any) -> ScoreQuery:
        """Validate the parameters of `score`."""
        return ScoreQuery.from_keywords(self._reader, **parameters)

    def _stream_frames(
        self, query: RecommendQuery, warn: WarningCallback
    ) -> Iterator[pd.DataFrame]:
        blocks = self.get_handler(query.options.exclude).rank_items(query, warn)
        yield from self.build_frames(query, blocks)

    def build_frames(
        self, query: RecommendQuery, blocks: Iterable[RankedBlock]
    ) -> Iterator[pd.DataFrame]:
        """Convert the ranked blocks of `query` to DataFrames with identical dtypes."""
        ids = self.get_handler(query.options.exclude).response_ids
        if query.similar_to:
            key_column, is_integer = "similar_to", ids.has_integer_items
        else:  # the request may name a user whose id is not an integer
            key_column, is_integer = "user", ids.has_integer_users
            is_integer = is_integer and restore_id_dtype(query.users or [], True).dtype != object
        for block in blocks:
            columns = {
                key_column: restore_id_dtype(block.keys, is_integer)[block.key_index],
                "rank": block.rank,
                "item": ids.items[block.item],
                "score": block.score,
            }
            if query.options.reasons:
                columns["name"] = np.array(block.names, object)
                columns["reason"] = np.array(block.reasons, object)
            yield build_dataframe(columns)

    def stream_query(self, query: RecommendQuery) -> Iterator[pd.DataFrame]:
        """Return the result of `stream` for a validated query."""
        return self._stream_frames(query, logger.warning)

    def run_query(self, query: RecommendQuery) -> pd.DataFrame:
        """Return the result of `recommend` for a validated query."""
        return concatenate_blocks(self.stream_query(query))

    def split_query(self, query: RecommendQuery, size: int) -> list[RecommendQuery]:
        """Split `query` into queries of at most `size` lists, whose results concatenate to its."""
        keys = self.get_handler(query.options.exclude).get_list_keys(query)
        return [query.restrict_to(keys[i : i + size]) for i in range(0, len(keys), size)]

    @declare_parameters(RecommendParameters)
    def recommend(self, users: Ids | None = None, **parameters: Any) -> pd.DataFrame:
        """Return the top k items for each user, under the request's and the run's rules.

        An id list is one id, any collection of ids, or a table with their column. For several
        users, `history` and `basket` take a mapping, or a table with a user column.

        Args:
            {parameters}

        Returns:
            A table with the columns `user` (or `similar_to`), `rank`, `item` and `score`. A list
            is shorter than k if too few items satisfy the rules.

        Raises:
            OptionError: A parameter is unknown or invalid, or the model does not support it.
            DataError: A table is invalid, a rule names an unknown attribute or value, or an id is
                unknown with `unknown="error"`.

        Example:
            >>> shop.recommend("ada", history=["b32"], where="format!=ebook", max_per="author=2")
        """
        return self.run_query(self.build_query(users=users, **parameters))

    @declare_parameters(RecommendParameters)
    def stream(self, users: Ids | None = None, **parameters: Any) -> Iterator[pd.DataFrame]:
        """Yield the table of `recommend` in blocks of bounded size.

        The parameters and errors are those of `recommend`.

        Example:
            >>> for block in shop.stream(k=100):
            ...     print(len(block))
        """
        return self.stream_query(self.build_query(users=users, **parameters))

    @declare_parameters(AudienceParameters)
    def audience(self, items: Ids, **parameters: Any) -> pd.DataFrame:
        """Return the k users who are most likely to interact with each item next.

        Args:
            {parameters}

        Returns:
            A table with the columns `item`, `rank`, `user` and `score`. The score combines the
            user's standardized score for the item with the user's recent activity.

        Raises:
            OptionError: A parameter is unknown or invalid.
            DataError: As for `recommend`.

        Example:
            >>> shop.audience(["b16", "b32"], k=500)
        """
        query = self.build_audience_query(items=items, **parameters)
        columns = self._serving_handler.rank_users(query, logger.warning)
        return build_dataframe(columns | self._type_ids(columns["user"], columns["item"]))

    def _type_ids(self, users: Iterable[str], items: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the columns user and item, with the dtypes that `convert` read."""
        ids = self._serving_handler.response_ids
        return {
            "user": restore_id_dtype(users, ids.has_integer_users),
            "item": restore_id_dtype(items, ids.has_integer_items),
        }

    def score(
        self, pairs: pd.DataFrame | Iterable[tuple[Id, Id]], *, unknown: Unknown = "warn"
    ) -> pd.DataFrame:
        """Return the score that `recommend` gives each pair.

        Args:
            pairs: A table with a user and an item column, or a list of (user, item).
            unknown: `"warn"` scores an unknown user as a cold-start user, and an unknown item as
                NaN. `"error"` raises.

        Returns:
            A copy of the table, with the column `score`.

        Raises:
            DataError: `pairs` is malformed, or an id is unknown with `unknown="error"`.

        Example:
            >>> shop.score([("ada", "b16"), ("ada", "b17")])
        """
        query = self.build_score_query(pairs=pairs, unknown=unknown)
        if not isinstance(pairs, pd.DataFrame):
            pairs = pd.DataFrame(self._type_ids(query.users, query.items))
        return pairs.assign(score=self._serving_handler.score_pairs(query, logger.warning))

    @declare_parameters(ExplainParameters)
    def explain(
        self,
        user: Id | None = None,
        item: Id | None = None,
        top: int = 10,
        output: str | Path | None = None,
        **parameters: Any,
    ) -> Explanation:
        """Explain one item's score for one user: a reason, the score's parts, and the paths.

        Args:
            {parameters}
            output: Also write a `.html`, `.json` or `.txt` file.

        Returns:
            An `Explanation`.

        Raises:
            OptionError: A parameter is invalid, `output` exists and is no earlier explanation, or
                the model has no explanations.
            DataError: The item is unknown.

        Example:
            >>> shop.explain("ada", "b16", output="why.html").reason
        """
        query = self.build_explain_query(user=user, item=item, top=top, **parameters)
        path = None if output is None else Path(output)
        if path is not None:
            if path.suffix.lower() not in _RENDERERS:
                raise OptionError(f"output={path}: must end in {', '.join(_RENDERERS)}.")
            replacing.check_output_replaceable(path, replacing.EXPLANATION_HEADER)
        handler = self.get_handler(query.user_query.options.exclude)
        explanation = build_explanation(handler, query, logger.warning)
        if path is not None:
            write_text(path, _RENDERERS[path.suffix.lower()](explanation))
        return explanation

    def audit(self, output: str | Path | None = None) -> pd.DataFrame:
        """Return the relevance of each triplet of the knowledge graph.

        Args:
            output: Also write a `.csv` or `.parquet` file, with a summary and a plot beside it.

        Returns:
            A table with the columns `head`, `relation`, `tail` and `relevance`.

        Raises:
            OptionError: The model has no relevance, or `output` exists and is no earlier audit.

        Example:
            >>> shop.audit().nsmallest(10, "relevance")
        """
        path = None if output is None else Path(output)
        return auditing.audit_triplets(self._serving_handler.scorer, path)

    def export(self, output: str | Path) -> dict[str, Any]:
        """Write the user, item and entity vectors, with their ids.

        Args:
            output: The directory to create.

        Returns:
            The content of `export.json`.

        Raises:
            OptionError: The model's score is not an inner product.
            RunError: `output` exists.

        Example:
            >>> shop.export("vectors")["score"]
        """
        return exporting.export_vectors(self._run, self._serving_handler.scorer, Path(output))


def concatenate_blocks(blocks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the blocks of a response as one table."""
    tables = list(blocks)
    return tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)
