"""Rules compiled to arrays over a run's items."""

import operator
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import DataError, OptionError, suggest_name
from recbole_kgil.ingest.roles import normalize_column_name
from recbole_kgil.scoring.csr import Csr, build_row_pointers
from recbole_kgil.serving.ids import IdResolver, WarningCallback
from recbole_kgil.serving.rules import COMPARISONS, Boost, Cap, Condition, Rules, parse_number

ITEM_ATTRIBUTE = "item"  # in a condition, tests the item id unless the run has such an attribute

_CACHE_SIZE = 32  # compiled conditions, id lists, caps and boosts: this many of each
_MAX_SUGGESTION_CANDIDATES = 2000  # fuzzy matching is slow
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def _normalize_value(value: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


class _RelationIndex:
    """The values of one relation: the distinct tails of its triplets."""

    def __init__(self, knowledge: Knowledge, relation: int) -> None:
        triplets = knowledge.triplets[knowledge.triplets[:, 1] == relation]
        tails, value_index = np.unique(triplets[:, 2], return_inverse=True)
        shape = len(knowledge.entities), len(tails)
        by_entity = Csr.from_pairs(triplets[:, 0], value_index, shape)
        self.item_values = by_entity.select_rows(knowledge.item_entity)
        self.value_items = self.item_values.transpose()
        ids = [knowledge.entities[tail] for tail in tails.tolist()]
        self.names = [knowledge.entity_names.get(entity, entity) for entity in ids]
        self.by_id = {entity: [index] for index, entity in enumerate(ids)}
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self.by_name[_normalize_value(name)].append(index)

    @cached_property
    def numbers(self) -> ndarray:
        """(values,): each value's name as a number, or NaN."""
        return np.array([*map(parse_number, self.names)], np.float64)

    def find_values(self, text: str) -> list[int]:
        return self.by_id.get(text) or self.by_name.get(_normalize_value(text), [])

    def mark_items(self, values: list[int] | ndarray) -> ndarray:
        """Return (items,) bool: the item has one of `values`."""
        mask = np.zeros(self.item_values.n_rows, bool)
        mask[self.value_items.select_rows(np.asarray(values, np.int64)).col] = True
        return mask


class Caps(NamedTuple):
    """Groups of items that share a capped value, and each group's limit."""

    item_groups: Csr
    group_items: Csr
    limits: ndarray  # (groups,) int32


class AttributeLookup:
    """Evaluates conditions on a run's items. A relation is indexed on first use.

    With `strict`, an unknown attribute or value raises `DataError`. Otherwise no item has it,
    which suits stored rules: an update may remove a value's last item.
    """

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._indexes: dict[int, _RelationIndex] = {}
        self._relations = {name: index for index, name in enumerate(knowledge.relations) if index}

    @cached_property
    def _names(self) -> dict[str, str]:
        """Attribute names, by their exact and their normalized spelling."""
        names = [*self._relations, *self._knowledge.item_values]
        return {normalize_column_name(name): name for name in names} | {n: n for n in names}

    def _find_attribute(
        self, name: str, keyword: str, strict: bool
    ) -> tuple[ndarray | None, _RelationIndex | None]:
        """Return an attribute's exact numeric values and its relation; either may be None."""
        found = self._names.get(name) or self._names.get(normalize_column_name(name))
        if found is None:
            if not strict:
                return None, None
            known = [*islice(dict.fromkeys(self._names.values()), _MAX_SUGGESTION_CANDIDATES)]
            hint = suggest_name(name[:80], known) or f" It has: {', '.join(known) or 'none':.300}."
            raise DataError(f"{keyword}: this run has no relation {name:.80}.{hint}")
        relation = self._relations.get(found, 0)
        if relation and relation not in self._indexes:
            self._indexes[relation] = _RelationIndex(self._knowledge, relation)
        return self._knowledge.item_values.get(found), self._indexes.get(relation)

    def match_items(self, condition: Condition, keyword: str, strict: bool) -> ndarray:
        """Return (items,) bool: the item meets `condition`. `keyword` labels error messages."""
        if condition.operator in COMPARISONS:
            return self._compare_items(condition, keyword, strict)
        if condition.attribute == ITEM_ATTRIBUTE and ITEM_ATTRIBUTE not in self._names:
            mask = self._match_ids(condition, keyword, strict)
        else:
            mask = self._match_values(condition, keyword, strict)
        return ~mask if condition.operator == "!=" else mask

    def _match_ids(self, condition: Condition, keyword: str, strict: bool) -> ndarray:
        indices = self._knowledge.items.to_index([*condition.values])
        if strict and not indices.all():
            missing = condition.values[int(indices.argmin())]
            raise DataError(f"{keyword}: this run has no item {missing:.80}.")
        mask = np.zeros(len(self._knowledge.items), bool)
        mask[indices] = True
        return mask

    def _match_values(self, condition: Condition, keyword: str, strict: bool) -> ndarray:
        exact, relation = self._find_attribute(condition.attribute, keyword, strict)
        numbers, values = [], []
        for text in dict.fromkeys(condition.values):
            if exact is not None and (number := parse_number(text)) is not None:
                numbers.append(number)
            elif relation and (found := relation.find_values(text)):
                values += found
            elif strict:
                known = islice(relation.by_name if relation else (), _MAX_SUGGESTION_CANDIDATES)
                raise DataError(
                    f"{keyword}: no item has {condition.attribute}={text:.80}."
                    + suggest_name(text[:80], known)
                )
        mask = np.zeros(len(self._knowledge.items), bool)
        if exact is not None:
            mask |= np.isin(exact, numbers)
        return mask | relation.mark_items(values) if relation else mask

    def _compare_items(self, condition: Condition, keyword: str, strict: bool) -> ndarray:
        exact, relation = self._find_attribute(condition.attribute, keyword, strict)
        compare, threshold = _COMPARE[condition.operator], parse_number(condition.values[0])
        assert threshold is not None  # the parser checked it
        if exact is not None:
            return compare(exact, threshold)
        if relation and np.isfinite(relation.numbers).all():
            return relation.mark_items(np.flatnonzero(compare(relation.numbers, threshold)))
        if strict:
            raise DataError(
                f"{keyword}={condition!s:.80}: this run has no numeric values of"
                f" {condition.attribute}. Use = or !=, or add the numbers with update --items."
            )
        return np.zeros(len(self._knowledge.items), bool)

    def sum_boosts(self, boosts: tuple[Boost, ...], strict: bool) -> ndarray:
        """Return (items,) float32: the total amount that `boosts` add to each item's score."""
        total = np.zeros(len(self._knowledge.items), np.float32)
        for condition, amount in boosts:
            total += np.float32(amount) * self.match_items(condition, "boost", strict)
        return total

    def _group_items(self, attribute: str, strict: bool) -> Csr:
        """Return items -> the distinct values of `attribute`."""
        exact, relation = self._find_attribute(attribute, "max_per", strict)
        if exact is not None:
            has_value = ~np.isnan(exact)
            values, groups = np.unique(exact[has_value], return_inverse=True)
            return Csr.from_arrays(build_row_pointers(has_value), groups, None, len(values))
        return relation.item_values if relation else Csr.create_empty(len(self._knowledge.items), 0)

    def build_caps(self, stored: tuple[Cap, ...], requested: tuple[Cap, ...]) -> Caps:
        """Number the values of all capped attributes as one set of groups."""
        items, groups = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        limits = np.empty(0, np.int32)
        for cap in dict.fromkeys(stored + requested):
            values = self._group_items(cap.attribute, strict=cap not in stored)
            items.append(values.row)
            groups.append(values.col + len(limits))
            limits = np.append(limits, np.full(values.n_cols, cap.limit, np.int32))
        shape = len(self._knowledge.items), len(limits)
        item_groups = Csr.from_pairs(np.concatenate(items), np.concatenate(groups), shape)
        return Caps(item_groups, item_groups.transpose(), limits)


def _mark_ids(knowledge: Knowledge, ids: tuple[str, ...]) -> tuple[ndarray, list[str]]:
    """Return (items,) bool for the known `ids`, and the unknown ones."""
    indices = knowledge.items.to_index([*ids])
    mask = np.zeros(len(knowledge.items), bool)
    mask[indices] = True
    return mask, [ids[position] for position in np.flatnonzero(indices == 0)]


class CompiledRules(NamedTuple):
    """A request's rules and the run's stored rules together. The arrays are shared: read only."""

    allowed: ndarray  # (items,) bool; a subset of the offered items
    is_filtered: bool  # whether any rule restricts `allowed`
    boosts: ndarray | None  # (items,) float32
    caps: Caps
    min_novel_share: float


class RuleCompiler:
    """Compiles rules for one snapshot, and caches the parts that requests repeat.

    Args:
        data: The snapshot whose items the rules select.
        stored: The run's stored rules, which are part of every result.
    """

    def __init__(self, data: Snapshot, stored: Rules) -> None:
        self._data, self._stored = data, stored
        lookup, cache = AttributeLookup(data.knowledge), lru_cache(_CACHE_SIZE)
        self._match_items = cache(lookup.match_items)
        self._sum_boosts = cache(lookup.sum_boosts)
        self._build_caps = cache(lookup.build_caps)
        self._mark_ids = cache(partial(_mark_ids, data.knowledge))

    def _apply_filters(
        self, allowed: ndarray, rules: Rules, strict: bool, report: Callable[[list[str]], None]
    ) -> ndarray:
        """Return `allowed` without the items that `rules` remove; `report` gets unknown ids."""
        if rules.items is not None:
            mask, unknown = self._mark_ids(rules.items)
            report(unknown)
            allowed = allowed & mask
        if rules.exclude_items:
            mask, unknown = self._mark_ids(rules.exclude_items)
            report(unknown)
            allowed = allowed & ~mask
        for condition in rules.where:
            allowed = allowed & self._match_items(condition, "where", strict)
        return allowed

    @cached_property
    def stored(self) -> CompiledRules:
        """The stored rules alone."""
        rules, offered = self._stored, self._data.offered
        allowed = self._apply_filters(offered, rules, False, lambda unknown: None)
        return CompiledRules(
            allowed=allowed,
            is_filtered=allowed is not offered,
            boosts=self._sum_boosts(rules.boost, False) if rules.boost else None,
            caps=self._build_caps(rules.max_per, ()),
            min_novel_share=rules.min_novel_share,
        )

    def compile_rules(self, rules: Rules, resolver: IdResolver) -> CompiledRules:
        """Combine a request's `rules` with the stored ones. A request cannot relax those.

        Raises:
            DataError: An attribute or a value is unknown, or `resolver` rejects an item id.
        """
        stored, report = self.stored, partial(resolver.report_unknown, kind="item")
        allowed = self._apply_filters(stored.allowed, rules, True, report)
        boosts, caps = stored.boosts, stored.caps
        if rules.boost:
            requested = self._sum_boosts(rules.boost, True)
            boosts = requested if boosts is None else boosts + requested
        if rules.max_per:
            caps = self._build_caps(self._stored.max_per, rules.max_per)
        share = max(stored.min_novel_share, rules.min_novel_share)
        return CompiledRules(allowed, allowed is not self._data.offered, boosts, caps, share)


def validate_rules(document: Mapping[str, Any], data: Snapshot, warn: WarningCallback) -> None:
    """Check rules against the snapshot of the run that will store them.

    Args:
        document: The result of `Rules.to_document`.
        data: The new run's snapshot.
        warn: Receives a message about unknown item ids.

    Raises:
        DataError: An attribute or a value is unknown.
        OptionError: No item passes the filters.
    """
    compiler = RuleCompiler(data, Rules())
    compiled = compiler.compile_rules(Rules.from_document(document), IdResolver("warn", warn))
    if not compiled.allowed.any():
        raise OptionError("rules: no item passes every filter, so every list would be empty.")
