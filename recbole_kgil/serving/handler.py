"""Runs validated queries on one scorer: from the caller's ids to ranked lists."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.errors import OptionError
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.serving.audience import AudienceRanker
from recbole_kgil.serving.events import index_events
from recbole_kgil.serving.filters import CompiledRules, RuleCompiler
from recbole_kgil.serving.ids import IdResolver, ResponseIds, WarningCallback
from recbole_kgil.serving.query import AudienceQuery, RecommendQuery, ScoreQuery
from recbole_kgil.serving.rules import Rules
from recbole_kgil.serving.selection import Selector, TopK

MAX_BLOCK_ROWS = 1 << 19
MAX_BLOCK_LISTS = 1 << 13
MAX_AUDIENCE_BLOCK_ITEMS = 256  # items that share one pass over their candidate users


class RankedBlock(NamedTuple):
    """A block of a response. Each array has one entry for each recommendation."""

    keys: list[str]  # the lists' users, or their `similar_to` items
    key_index: ndarray  # indices into `keys`
    rank: ndarray
    item: ndarray  # item indices
    score: ndarray
    names: list[str] | None
    reasons: list[str] | None


class _UserRows(NamedTuple):
    """A query's users and their context, as indices. There is one row for each list."""

    users: ndarray  # 0 for an anonymous or unknown user
    fresh: Interactions | None  # `user` is the row number
    basket: Csr | None
    exclusions: Csr | None

    def slice_rows(self, block: slice) -> "_UserRows":
        if block == slice(0, len(self.users)):
            return self
        fresh = self.fresh
        if fresh is not None:
            fresh = fresh[slice(*fresh.user.searchsorted([block.start, block.stop]))]
            fresh = replace(fresh, user=fresh.user - block.start)
        basket, exclusions = (
            None if each is None else each.slice_rows(block)
            for each in (self.basket, self.exclusions)
        )
        return _UserRows(self.users[block], fresh, basket, exclusions)


def _merge_entries(matrices: list[Csr], shape: tuple[int, int]) -> Csr:
    """Return the union of the matrices' entries."""
    if len(matrices) <= 1:
        return matrices[0] if matrices else Csr.create_empty(*shape)
    rows, columns = zip(*((each.row, each.col) for each in matrices), strict=True)
    return Csr.from_pairs(np.concatenate(rows), np.concatenate(columns), shape)


class RequestHandler:
    """Runs queries on one of a run's scorers: the serving scorer or the test scorer.

    Args:
        scorer: The scorer.
        users: The run's user ids, which may be more than the scorer's.
        build_stored_histories: Returns the histories of user indices, without fresh events.
        response_ids: The dtypes of ids in a DataFrame response.
        stored_rules: The run's rules, which every query obeys.
    """

    def __init__(
        self,
        scorer: Scorer,
        users: IdMap,
        build_stored_histories: Callable[[ndarray], Histories],
        response_ids: ResponseIds,
        stored_rules: Rules,
    ) -> None:
        self.scorer = scorer
        self.users = users
        self.items = scorer.data.items
        self.response_ids = response_ids
        self.rule_compiler = RuleCompiler(scorer.data, stored_rules)
        self._build_stored_histories = build_stored_histories

    def get_list_keys(self, query: RecommendQuery) -> list[str]:
        """Return the users, or the `similar_to` items, that the query's lists are for."""
        return query.similar_to or query.users or [*filter(None, self.users[1:])]

    def _compile_rules(self, query: RecommendQuery, resolver: IdResolver) -> CompiledRules:
        rules = self.rule_compiler.compile_rules(query.rules, resolver)
        if query.options.new_items:
            allowed = rules.allowed & (self.scorer.item_degree == 0)
            if not allowed.any():
                raise OptionError(
                    "new_items: no allowed item is new. Give convert or update an item table that"
                    " includes the items without interactions."
                )
            rules = rules._replace(allowed=allowed, is_filtered=True)
        if rules.is_filtered and not rules.allowed.any():
            resolver.warn(
                "No item passes every filter. To allow any of several values, write RELATION=A|B."
            )
        return rules

    def _index_items(
        self, by_user: dict[str, list[str]], keys: list[str], resolver: IdResolver
    ) -> Csr | None:
        """Return keys -> their known items in `by_user`, or None if there is none."""
        lists = [by_user.get(key, ()) for key in keys] if by_user else []
        if not (ids := [item for items in lists for item in items]):
            return None
        items = resolver(self.items, ids, "item")
        rows = np.repeat(np.arange(len(keys)), [*map(len, lists)])
        return Csr.from_pairs(rows[items > 0], items[items > 0], (len(keys), len(self.items)))

    def _index_users(
        self, query: RecommendQuery, keys: list[str], resolver: IdResolver
    ) -> _UserRows:
        if query.anonymous:
            users = np.zeros(len(keys), np.int64)
        else:
            users = resolver(self.users, keys, "user", "treated as a cold-start user")
        for name, by_user in ("history", query.history), ("basket", query.basket):
            if by_user and (others := by_user.keys() - set(keys)):
                resolver.warn(f"{name} has {len(others):,} users who are not in users: skipped.")
        if query.exclusions and query.anonymous and query.exclusions.keys().isdisjoint(keys):
            resolver.warn("exclude_items is per user, and has none of this request's users.")
        fresh = None
        if query.history:
            by_row = [query.history.get(key, []) for key in keys]
            fresh = index_events(by_row, users, self.scorer.log, resolver)
        basket = self._index_items(query.basket, keys, resolver)
        return _UserRows(users, fresh, basket, self._index_items(query.exclusions, keys, resolver))

    def _build_row_histories(self, rows: _UserRows) -> Histories:
        fresh = rows.fresh if rows.fresh is not None and len(rows.fresh) else None
        basket = rows.basket if rows.basket is not None and len(rows.basket.col) else None
        if fresh is None and basket is None:
            return self._build_stored_histories(rows.users)
        return self.scorer.build_histories(rows.users, fresh, basket)

    def build_histories(self, query: RecommendQuery, warn: WarningCallback) -> Histories:
        """Return the histories of the query's users, with their fresh events and baskets."""
        resolver = IdResolver(query.options.unknown, warn)
        keys = self.get_list_keys(query)
        return self._build_row_histories(self._index_users(query, keys, resolver))

    def _build_block(
        self, keys: list[str], top: TopK, reasons: list[list[str]] | None
    ) -> RankedBlock:
        scores, items = top
        row, column = items.nonzero()
        item = items[row, column]
        block = RankedBlock(keys, row, column + 1, item, scores[row, column], None, None)
        if reasons is None:
            return block
        return block._replace(
            names=[*map(self.scorer.data.knowledge.get_node_name, item.tolist())],
            reasons=[reasons[i][j] for i, j in zip(row, column, strict=True)],
        )

    def validate_query(self, query: RecommendQuery, warn: WarningCallback) -> None:
        """Emit the warnings and raise the errors of `rank_items`, without ranking."""
        resolver, keys = IdResolver(query.options.unknown, warn), self.get_list_keys(query)
        self._compile_rules(query, resolver)
        if query.similar_to:
            resolver(self.items, keys, "item")
        else:
            self._index_users(query, keys, resolver)

    def rank_items(self, query: RecommendQuery, warn: WarningCallback) -> Iterator[RankedBlock]:
        """Return the query's lists in blocks of bounded size; there is at least one block.

        Every id is resolved before the first block, so all warnings precede it.

        Raises:
            DataError: An attribute or a value is unknown, or an id is with `unknown="error"`.
            OptionError: The model does not support the request.
        """
        resolver = IdResolver(query.options.unknown, warn)
        rules = self._compile_rules(query, resolver)
        can_repeat = self.scorer.repeatable or query.options.exclude == "none"
        if rules.min_novel_share and (query.similar_to or not can_repeat):
            rules = rules._replace(min_novel_share=0.0)
        selector = Selector.from_rules(rules, query.options.k, len(self.items) - 1)
        block_size = min(max(MAX_BLOCK_ROWS // selector.k, 1), MAX_BLOCK_LISTS)
        rank = self._rank_similar_items if query.similar_to else self._rank_for_users
        return rank(query, resolver, selector, block_size)

    def _rank_for_users(
        self, query: RecommendQuery, resolver: IdResolver, selector: Selector, block_size: int
    ) -> Iterator[RankedBlock]:
        scorer, keys = self.scorer, self.get_list_keys(query)
        all_rows = self._index_users(query, keys, resolver)
        keep_seen = query.options.exclude == "none"
        for start in range(0, len(keys) or 1, block_size):
            block = slice(start, min(start + block_size, len(keys)))
            rows = all_rows.slice_rows(block)
            histories = self._build_row_histories(rows)
            # `histories.excluded` includes the basket, which stays hidden with `keep_seen`.
            extra = [rows.exclusions, rows.basket if keep_seen else None]
            excluded = [each for each in extra if each is not None]
            if not (selector.has_rules or excluded):
                top = scorer.top_k(histories, selector.k, keep_seen=keep_seen)
            else:
                excluded += [] if keep_seen else [histories.excluded]
                merged = _merge_entries(excluded, (len(histories), len(self.items)))
                top = selector.rank_for_users(scorer, histories, merged)
            reasons = scorer.format_reasons(histories, top[1]) if query.options.reasons else None
            yield self._build_block(keys[block], top, reasons)

    def _rank_similar_items(
        self, query: RecommendQuery, resolver: IdResolver, selector: Selector, block_size: int
    ) -> Iterator[RankedBlock]:
        scorer = self.scorer
        indices = resolver(self.items, self.get_list_keys(query), "item")
        indices = indices[indices > 0]
        for start in range(0, len(indices) or 1, block_size):
            items = indices[start : start + block_size]
            top = selector.rank_similar_items(scorer, items)
            reasons = None
            if query.options.reasons:
                names = map(scorer.data.knowledge.get_node_name, items.tolist())
                reasons = [[f"Similar to {name}"] * selector.k for name in names]
            yield self._build_block(self.items.take(items).tolist(), top, reasons)

    def score_pairs(self, query: ScoreQuery, warn: WarningCallback) -> ndarray:
        """Return each pair's score with the stored boosts; NaN for an item without a score."""
        resolver = IdResolver(query.options.unknown, warn)
        users = resolver(self.users, query.users, "user", "scored as a cold-start user")
        items = resolver(self.items, query.items, "item", "no score")
        scores = np.full(len(items), np.nan, np.float32)
        if len(known := np.flatnonzero(items)):
            distinct, rows = np.unique(users[known], return_inverse=True)
            histories = self._build_stored_histories(distinct)
            scores[known] = self.scorer.score_pairs(histories, rows, items[known])
        scores[np.isinf(scores)] = np.nan
        boosts = self.rule_compiler.stored.boosts
        return scores if boosts is None else scores + boosts[items]

    @cached_property
    def _audience_ranker(self) -> AudienceRanker:
        return AudienceRanker(self.scorer)

    @cached_property
    def _excluded_users(self) -> Csr:
        """Items -> the users from whom `recommend` hides them."""
        return self.scorer.log.all_user_histories.excluded.transpose()

    def rank_users(self, query: AudienceQuery, warn: WarningCallback) -> dict[str, ndarray]:
        """Return the columns item, rank, user and score of the items' audiences, with text ids.

        An item that is removed, or that fails a filter, has no audience.

        Raises:
            DataError: An attribute or a value is unknown, or an id is with `unknown="error"`.
        """
        resolver = IdResolver(query.options.unknown, warn)
        allowed = self.rule_compiler.compile_rules(query.rules, resolver).allowed
        items = resolver(self.items, query.items, "item")
        if len(filtered := items[(items > 0) & ~allowed[items]]):
            names = ", ".join(self.items.take(filtered))
            warn(f"These items are removed or fail a filter, and have no audience: {names:.200}.")
        items = items[allowed[items]]

        is_eligible = np.full(len(self.users), query.users is None)
        is_eligible[resolver(self.users, query.users or [], "user")] = True
        is_eligible[resolver(self.users, query.exclude_users, "user")] = False
        hidden = [] if query.options.exclude == "none" else [self._excluded_users]
        keys = [*query.exclusions]
        if (exclusions := self._index_items(query.exclusions, keys, resolver)) is not None:
            users = resolver(self.users, keys, "user")[exclusions.row]
            hidden.append(Csr.from_pairs(exclusions.col, users, (len(allowed), len(is_eligible))))

        def get_eligible(item: int) -> ndarray:
            mask = is_eligible.copy()
            for matrix in hidden:
                mask[matrix.col[matrix.get_row_slice(item)]] = False
            return mask

        ranked = [(np.empty(0, np.int64), np.empty(0, np.float32))]
        for start in range(0, len(items), MAX_AUDIENCE_BLOCK_ITEMS):
            block = items[start : start + MAX_AUDIENCE_BLOCK_ITEMS]
            ranked += self._audience_ranker.rank_users(block, get_eligible, query.options.k)
        lengths = [len(users) for users, _ in ranked]
        users, scores = map(np.concatenate, zip(*ranked, strict=True))
        return {
            "item": self.items.take(items).repeat(lengths[1:]),
            "rank": np.concatenate([np.arange(1, length + 1) for length in lengths]),
            "user": self.users.take(users),
            "score": scores,
        }
