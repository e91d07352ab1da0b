"""Display names, attributes, exact numbers and vectors of items, from their columns."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from recbole_kgil.data.tables import ItemVectorTable
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest import attributes, kinds, roles, vectors
from recbole_kgil.ingest.attribute_tables import AttributeTable, get_configured_kind
from recbole_kgil.ingest.readers.headers import normalize_header_cell
from recbole_kgil.ingest.record import AttributeColumn, ConversionState, ConversionSummary
from recbole_kgil.options.conversion import ReadingOptions

MIN_ROWS_TO_DROP_COLUMN = 20  # in a smaller update, distinct values do not prove a column unique
_TITLE_YEAR_PATTERN = r"\(((?:18|19|20)\d\d)\)$"  # as in Up (2009)


@dataclass(frozen=True)
class ItemCatalogue:
    """What the item columns say about the items."""

    ids: pd.Index
    names: pd.Series  # indexed by item
    attributes: pd.DataFrame  # item, relation, value, label
    values: pd.DataFrame | None  # item, attribute, value: the numbers before binning
    vectors: ItemVectorTable | None


def find_column(columns: Collection[str], name: str, flag: str) -> str:
    """Return the column called `name` in any spelling, or raise DataError that names `flag`."""
    key = roles.normalize_column_name(name)
    matches = [column for column in columns if roles.normalize_column_name(column) == key]
    if not matches:
        raise DataError(f"There is no column {name}. Choose --{flag} from: {', '.join(columns)}.")
    return name if name in columns else matches[0]


def rename_to_known(columns: dict[str, pd.Series], known: Iterable[str]) -> dict[str, pd.Series]:
    """Return `columns` with each name in the spelling that it has in `known`."""
    spellings = {roles.normalize_column_name(name): name for name in known}
    return {
        name
        if name in spellings.values()
        else spellings.get(roles.normalize_column_name(name), name): values
        for name, values in columns.items()
    }


def _find_name_column(columns: dict[str, pd.Series], name: str | None) -> str | None:
    if name is not None:
        return find_column(columns, name, "name_column")
    candidates = roles.find_label_columns(columns, "name")
    if len(candidates) > 1:
        candidates = [c for c in candidates if roles.normalize_column_name(c) != "label"]
    if len(candidates) > 1:
        raise DataError(
            "The items have no clear name column. Choose one with --name_column, from:"
            f" {', '.join(candidates)}."
        )
    for column in roles.find_label_columns(columns, "description"):
        values = columns[column]
        is_short = len(values) and values.str.len().median() <= 80
        if is_short and values.nunique() > len(values) / 2 and not values.iloc[0].startswith("['"):
            candidates.append(column)
    return candidates[0] if candidates else None


def _add_year_column(columns: dict[str, pd.Series], name: str | None) -> dict[str, pd.Series]:
    """Add the column `year` if the titles in the column `name` end with one."""
    if name not in columns or any("year" in roles.split_words(column) for column in columns):
        return columns
    years = columns[name].str.extract(_TITLE_YEAR_PATTERN)[0].dropna()
    return columns | {"year": years} if len(years) > 0.8 * len(columns[name]) else columns


def _fit_attribute_columns(
    items: AttributeTable,
    columns: dict[str, pd.Series],
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
    is_first: bool,
) -> dict[str, pd.Series]:
    """Add `columns` to `state` as attributes or as unused, and return the attributes' values."""
    name_column, table_name, extracted = state.item_name_column, items.table_name, {}
    available = [*columns, *items.vectors]
    selected = [find_column(available, name, "fact_columns") for name in options.fact_columns or ()]
    for column in sorted(columns, key=lambda column: column == name_column):
        values, kind = columns[column], get_configured_kind(column, options)
        example = values.iloc[0] if len(values) else ""
        role = "name" if column == name_column else "not used"
        is_requested = column in selected or kind is not None
        is_candidate = is_requested or not selected
        if column == name_column and not is_requested:
            # A title's words are attributes only if the items have nothing but numbers.
            kinds_in_use = {fitted.kind for fitted in state.item_attributes.values()}
            is_description = bool(roles.find_label_columns([column], "description"))
            is_candidate &= is_description or kinds_in_use <= {"number", "date"}
            kind = "text"
        description = "" if len(values) else "empty"
        if is_candidate:
            relation = normalize_header_cell(column) or "fact"
            fitted = attributes.fit_column(column, relation, values, kind, options)
            result = attributes.extract_attribute_values(values, fitted)
            is_requested |= not is_first and len(values) < MIN_ROWS_TO_DROP_COLUMN
            if result.duplicated().any() or (is_requested and len(result)):
                state.item_attributes[column], extracted[column] = fitted, result
                role = "name, attribute" if column == name_column else "attribute"
                description = attributes.describe_column(fitted, values, result)
            elif column != name_column and fitted.kind != "ignore":
                role, description = "dropped", "no value is shared"
        if column not in extracted and len(values):
            state.unused_item_columns.append(column)
        summary.add_column(table_name, column, role, description, example)
    return extracted


def build_verbatim_columns(
    items: AttributeTable, options: ReadingOptions
) -> dict[str, AttributeColumn]:
    """Return columns that keep each value as it is, for a graph that has no fitted columns."""
    name_column = _find_name_column(items.columns, options.name_column)
    selected = [find_column(items.columns, c, "fact_columns") for c in options.fact_columns or ()]
    separator = options.tag_separator or "|"
    return {
        column: AttributeColumn(
            relation=normalize_header_cell(column) or "fact", kind="list", separator=separator
        )
        for column in selected or items.columns
        if selected or column != name_column
    }


def _fit_new_columns(
    items: AttributeTable,
    columns: dict[str, pd.Series],
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> dict[str, pd.Series]:
    """Fit the columns of an update that no earlier table had, and report those that are unused."""
    others = [c for c in columns if c not in state.item_attributes and c != state.item_name_column]
    is_open = not state.is_legacy and "fact_columns" not in state.options
    new = {
        column: columns[column]
        for column in others
        if get_configured_kind(column, options)
        or (is_open and column not in state.unused_item_columns)
    }
    extracted = _fit_attribute_columns(items, new, options, state, summary, is_first=False)
    if extracted:
        summary.notes.append(f"New item attributes: {', '.join(extracted)}")
    unused = [c for c in others if c not in extracted and c not in state.text_columns]
    if items.table_name == "items" and (unused := [c for c in unused if len(columns[c])]):
        summary.notes.append(
            f"Item columns that are not attributes of this run: {', '.join(unused)}. To use one,"
            f" pass its kind, as in --column_kinds={unused[0]}=category"
        )
    return extracted


def _select_text_columns(
    columns: dict[str, pd.Series], options: ReadingOptions, state: ConversionState
) -> list[str]:
    """Return text_columns, or else the name and the categorical attributes.

    Long descriptions multiply the encoding time, and are used by default only without a name.
    """
    if options.text_columns:
        return [find_column(columns, name, "text_columns") for name in options.text_columns]
    name_column = state.item_name_column
    text_kinds = ("category", "list") if name_column else ("category", "list", "text")
    selected = [name_column] if name_column in columns else []
    for column, values in columns.items():
        fitted = state.item_attributes.get(column)
        kind = fitted.kind if fitted else None
        kind = "text" if roles.find_label_columns([column], "description") else kind
        has_words = values[:1000].str.contains(r"[^\W\d_]{2}").any()
        if kind in text_kinds and column != name_column and has_words:
            selected.append(column)
    if not (names := [*filter(None, selected)]):
        raise DataError(
            f"text_encoder={options.text_encoder} has no item text to encode. Pass --items with a"
            " title or a description, or name the columns with --text_columns."
        )
    return names


def _build_vectors(
    items: AttributeTable,
    columns: dict[str, pd.Series],
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
    known_items: Collection[str],
) -> ItemVectorTable | None:
    """Concatenate the vector columns and the encoded text. The first table fixes the layout."""
    blocks, encoder = dict(items.vectors), options.text_encoder
    is_first = not state.vector_dimensions and not state.text_columns
    if is_first:
        state.vector_dimensions = {name: block.matrix.shape[1] for name, block in blocks.items()}
        if encoder:
            state.text_columns = _select_text_columns(columns, options, state)
            is_directory = Path(encoder).is_dir()  # an update may run in another directory
            encoder = str(Path(encoder).resolve()) if is_directory else encoder
            state.options["text_encoder"] = encoder
    elif new_names := blocks.keys() - state.vector_dimensions.keys():
        raise DataError(
            f"An update cannot add the vector column {min(new_names)} to the run's item vectors."
            f" Pass --ignore_columns={min(new_names)}, or convert and train again."
        )
    elif encoder != state.options.get("text_encoder") or options.text_columns:
        raise OptionError(
            "An update keeps the run's item vectors comparable. Remove --text_encoder and"
            " --text_columns, or convert and train again."
        )
    texts = [columns[name] for name in state.text_columns if name in columns]
    missing = [name for name in state.text_columns if name not in columns]
    missing += [name for name in state.vector_dimensions if name not in blocks]
    dimensions = dict(state.vector_dimensions)
    if missing and (blocks or texts) and (is_known := items.ids.isin(known_items)).any():
        kept_ids = items.ids[is_known]  # a partial row must not replace a complete vector
        texts = [values[~values.index.isin(kept_ids)] for values in texts]
        for name, (ids, matrix) in blocks.items():
            blocks[name] = ItemVectorTable(ids[~ids.isin(kept_ids)], matrix[~ids.isin(kept_ids)])
        summary.notes.append(f"Known items keep their vectors: there is no column {missing[0]}")
    if encoder and any(map(len, texts)):
        blocks[encoder] = vectors.encode_texts(vectors.build_item_texts(texts), encoder)
        if is_first:
            state.text_dimension = blocks[encoder].matrix.shape[1]
            for name in state.text_columns:
                example = columns[name].iloc[0] if len(columns[name]) else ""
                description = f"encoded, {state.text_dimension} dimensions"
                summary.add_column(items.table_name, name, "vector", description, example)
    elif is_first and encoder:
        raise DataError(f"text_encoder={encoder}: {', '.join(state.text_columns)} has no text.")
    if encoder:
        dimensions[encoder] = state.text_dimension
    return vectors.concatenate_vectors(blocks, dimensions)


def build_catalogue(
    items: AttributeTable,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
    is_first: bool,
    known_items: Collection[str] = (),
) -> ItemCatalogue:
    """Convert item columns to names, attributes, exact numbers and vectors.

    Args:
        items: The columns.
        options: The reading options.
        state: The fitted columns. Those that are new are fitted and added.
        summary: Receives the interpretation of each column.
        is_first: Whether these are the first items of the data set.
        known_items: The items of the run that is updated.

    Raises:
        DataError: If an option names a missing column, or the name column is ambiguous.
    """
    raw_columns = items.columns
    if not is_first:
        known = [*state.item_attributes, *state.unused_item_columns, *state.text_columns]
        raw_columns = rename_to_known(raw_columns, [*known, state.item_name_column or ""])
    columns = {name: kinds.drop_missing(values) for name, values in raw_columns.items()}
    name_column = state.item_name_column
    if name_column not in columns or options.name_column:
        name_column = _find_name_column(columns, options.name_column) if columns else None
        state.item_name_column = name_column or state.item_name_column
    if is_first or "year" in state.item_attributes:
        columns = _add_year_column(columns, name_column)
    if is_first:
        extracted = _fit_attribute_columns(items, columns, options, state, summary, is_first)
    else:
        extracted = _fit_new_columns(items, columns, options, state, summary)
    triplets = [pd.DataFrame(columns=["item", "relation", "value", "label"], dtype=object)]
    exact_values = []
    for name, column in state.item_attributes.items():
        if name not in columns:
            continue
        if (result := extracted.get(name)) is None:
            result = attributes.extract_attribute_values(columns[name], column)
            if count := attributes.count_unparsed_values(column, columns[name], result):
                summary.notes.append(f"Values of {name} that are not a {column.kind}: {count:,}")
        if result.empty:
            continue
        label = column.relation if column.kind == "flag" else result.to_numpy()
        rows = {"item": result.index, "relation": column.relation, "value": result.to_numpy()}
        triplets.append(pd.DataFrame(rows | {"label": label}))
        if column.kind == "number":
            numbers = attributes.parse_numeric_values(columns[name], column)
            rows = {
                "item": numbers.index,
                "attribute": column.relation,
                "value": numbers.to_numpy(),
            }
            exact_values.append(pd.DataFrame(rows).drop_duplicates("item"))
    return ItemCatalogue(
        ids=items.ids,
        # A title may be a missing-value token, such as Unknown.
        names=raw_columns[name_column] if name_column else pd.Series([], dtype=object),
        attributes=pd.concat(triplets, ignore_index=True),
        values=pd.concat(exact_values, ignore_index=True) if exact_values else None,
        vectors=_build_vectors(items, columns, options, state, summary, known_items),
    )
