"""One knowledge graph from item attributes, triplets, links and names, with separate id spaces."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.ids import PAD
from recbole_kgil.errors import DataError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.attributes import collapse_whitespace
from recbole_kgil.ingest.items import ItemCatalogue
from recbole_kgil.ingest.record import ConversionState, ConversionSummary
from recbole_kgil.ingest.source_table import SourceTable
from recbole_kgil.options.conversion import ReadingOptions

TAILS_HINT = (
    "Pass --tails=own if tails are numbered separately from the items, or --tails=items if they"
    " are those items."
)


class GraphTables(NamedTuple):
    """The contents of NAME.kg, NAME.link and NAME.names."""

    kg: pd.DataFrame  # head, relation, tail
    link: pd.DataFrame  # item, entity
    names: pd.DataFrame  # kind, id, name


def _build_empty_frame(*columns: str) -> pd.DataFrame:
    return pd.DataFrame(columns=columns, dtype=object)


def _build_name_table(kind: str, ids: pd.Series | pd.Index, names: pd.Series) -> pd.DataFrame:
    texts = collapse_whitespace(names).to_numpy()
    table = pd.DataFrame({"kind": kind, "id": np.asarray(ids), "name": texts})
    return table[~table["name"].isin(["", PAD])]


def _read_id_columns(
    table: SourceTable,
    column_roles: tuple[str, ...],
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> pd.DataFrame:
    columns = {}
    for role in column_roles:
        key = f"{role}_column"
        name = getattr(options, key)
        if role == "item":  # item_column names the log's column; the links may differ
            name = table.find_column(name)
        column = table.resolve_column(role, name or table.find_column(state.options.get(key)))
        columns[role] = table.parse_ids(column)
        summary.add_column(table.spec.table_name, column, role, "ids", table.get_example(column))
    return pd.DataFrame(columns)


def _namespace_tails(
    kg: pd.DataFrame, items: pd.Index, namespace: str | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make category 1, brand 1 and item 1 three entities, and return their display names too."""
    is_numbered = kg["tail"].str.fullmatch(r"-?\d+") | kg["tail"].isin(items)
    tails = kg["tail"].where(~is_numbered, (namespace or kg["relation"]) + "=" + kg["tail"])
    names = _build_name_table("entity", tails[is_numbered], kg["tail"][is_numbered])
    return kg.assign(tail=tails), names


def _check_unambiguous_tails(table: SourceTable, kg: pd.DataFrame, items: pd.Index) -> None:
    numbered_items = items[items.str.fullmatch(r"-?\d+")]
    if (is_ambiguous := kg["tail"].isin(numbered_items).to_numpy()).any():
        tail = kg["tail"][is_ambiguous].iloc[0]
        cause = f"the tail {tail} may be item {tail}, or another entity with that number"
        table.reject_first_invalid_row(is_ambiguous, f"{cause}. {TAILS_HINT.rstrip('.')}")


def _read_display_names(
    table: SourceTable, link: pd.DataFrame, options: ReadingOptions, summary: ConversionSummary
) -> pd.DataFrame:
    by_role = {r: roles.find_role_columns(table.columns, r) for r in ("id", "item", "entity")}
    candidates = next(filter(None, by_role.values()), [])
    id_column = table.resolve_column("id", table.find_column(options.id_column), candidates)
    candidates = roles.find_label_columns(table.columns, "name")
    name_column = table.resolve_column("name", table.find_column(options.name_column), candidates)
    ids, kind = pd.Series(table.parse_ids(id_column)), "any"
    distinct_links = link[link["item"] != link["entity"]]
    if len(distinct_links):
        kind = next((role for role in ("item", "entity") if id_column in by_role[role]), "any")
    if kind == "any":
        is_both = ids.isin(distinct_links["item"]) & ids.isin(distinct_links["entity"])
        cause = f"{id_column} {{}} is both an item and another item's entity. Name the column"
        table.reject_first_invalid_row(
            is_both.to_numpy(), f"{cause} item_id or entity_id", id_column
        )
    summary.add_column("names", id_column, "id", "ids", table.get_example(id_column))
    summary.add_column("names", name_column, "name", "", table.get_example(name_column))
    return _build_name_table(kind, ids, pd.Series(table.get_texts(name_column)))


def build_graph(
    catalogue: ItemCatalogue,
    logged_items: pd.Index,
    tables: Mapping[str, SourceTable],
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> GraphTables:
    """Merge item attributes with the tables triplets, links and names.

    Args:
        catalogue: The items' attributes and names.
        logged_items: The ids of the items that have events.
        tables: The input tables by name. Any may be absent.
        options: The reading options.
        state: Receives whether there are triplets and links.
        summary: Receives the role of each column.

    Raises:
        DataError: If an id is blank or ambiguous, or an item has two entities.
    """
    kg, link = _build_empty_frame("head", "relation", "tail"), _build_empty_frame("item", "entity")
    names = [_build_name_table("item", catalogue.names.index, catalogue.names)]
    if table := tables.get("links"):
        state.has_links = True
        link = _read_id_columns(table, ("item", "entity"), options, state, summary)
        is_conflict = link["item"].duplicated() & ~link.duplicated()
        table.reject_first_invalid_row(
            is_conflict.to_numpy(), "this item already has another entity"
        )
        link = link.drop_duplicates()
    unlinked = catalogue.ids
    if table := tables.get("triplets"):
        state.has_triplets = True
        kg = _read_id_columns(table, ("head", "relation", "tail"), options, state, summary)
        items = logged_items.union(unlinked, sort=False)
        items = pd.Index(link["entity"]) if state.has_links else items
        if options.tails == "own":
            kg, tail_names = _namespace_tails(kg, items, state.tail_namespace)
            names.append(tail_names)
        elif options.tails is None and not state.has_links:
            _check_unambiguous_tails(table, kg, items)
        if not state.has_links:
            is_in_graph = logged_items.isin(kg["head"]) | logged_items.isin(kg["tail"])
            unlinked = unlinked.append(logged_items[is_in_graph]).unique()

    # Without links, an item is the entity with its id. With links, that id may be another entity.
    unlinked = unlinked[~unlinked.isin(link["item"])]
    entities = "item=" + unlinked if state.has_links else unlinked
    link = pd.concat(
        [link, pd.DataFrame({"item": unlinked, "entity": entities})], ignore_index=True
    )
    attributes = catalogue.attributes
    tails = attributes["relation"] + "=" + attributes["value"]  # brand X is not author X
    heads = attributes["item"].map(link.set_index("item")["entity"])
    triplets = pd.DataFrame({"head": heads, "relation": attributes["relation"], "tail": tails})
    is_first = ~tails.duplicated()
    names.append(_build_name_table("entity", tails[is_first], attributes["label"][is_first]))
    if table := tables.get("names"):
        names.insert(0, _read_display_names(table, link, options, summary))
    kg = pd.concat([kg, triplets]).drop_duplicates()
    return GraphTables(kg, link, pd.concat(names).drop_duplicates(["kind", "id"]))


def check_items_linked(graph: GraphTables, logged_items: pd.Index, source: str) -> None:
    """Raise DataError if no item of the log `source` is linked to an entity."""
    if not graph.link["item"].isin(logged_items).any():
        raise DataError(
            f"No item of {source} (such as {logged_items[0]}) is in the other tables. Write item"
            " ids identically in all tables, or map them to entities with --links."
        )
