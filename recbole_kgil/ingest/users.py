"""User attributes, from the columns of a user table."""

import pandas as pd

from recbole_kgil.ingest import attributes, kinds, roles
from recbole_kgil.ingest.attribute_tables import AttributeTable, get_configured_kind
from recbole_kgil.ingest.items import MIN_ROWS_TO_DROP_COLUMN, rename_to_known
from recbole_kgil.ingest.readers.headers import normalize_header_cell
from recbole_kgil.ingest.record import ConversionState, ConversionSummary
from recbole_kgil.options.conversion import ReadingOptions

MIN_USERS_PER_STORED_VALUE = 3  # the conversion record outlives the erasure of a user
_PERSONAL_WORDS = {
    *("email", "mail", "phone", "mobile", "telephone", "address", "street", "ip", "password"),
    *("ssn", "iban", "username", "firstname", "lastname", "surname", "fullname", "nickname"),
}
_PERSON_NAME_PREFIXES = {"first", "last", "full", "given", "family", "middle", "user", "display"}


def _identifies_person(column: str, values: pd.Series) -> bool:
    """Return whether a column has names or contact details."""
    words = roles.split_words(column)
    is_name = words[-1:] == ["name"] and (
        len(words) == 1
        or words[0] in _PERSON_NAME_PREFIXES
        or bool(roles.find_role_columns([column], "user"))
    )
    is_contact = bool(_PERSONAL_WORDS & {*words[-1:], *words[-2:-1]}) and values.nunique() > 2
    return is_name or is_contact or values.str.fullmatch(r"\S+@\S+\.\w+").mean() > 0.5


def _fit_user_column(
    name: str,
    values: pd.Series,
    options: ReadingOptions,
    state: ConversionState,
) -> tuple[str, str]:
    """Add a column to `state` if users share its values, and return its role and description."""
    kind = get_configured_kind(name, options)
    if kind is None and _identifies_person(name, values):
        return "dropped", "identifies a person"
    column = attributes.fit_column(
        name, normalize_header_cell(name) or "attribute", values, kind, options
    )
    if column.kind in ("ignore", "vector"):
        return "not used", ""
    extracted = attributes.extract_attribute_values(values, column.model_copy())
    is_requested = kind is not None or len(values) < MIN_ROWS_TO_DROP_COLUMN
    if extracted.empty or (extracted.duplicated(keep=False).mean() < 0.5 and not is_requested):
        return "dropped", "few values are shared"
    state.user_attributes[name] = column
    return "attribute", attributes.describe_column(column, values, extracted)


def build_user_attributes(
    users: AttributeTable,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> pd.DataFrame:
    """Convert user columns to attributes, as item columns are converted.

    Args:
        users: The columns of the user table.
        options: The reading options.
        state: The fitted columns. Those that are new are fitted and added.
        summary: Receives the interpretation of each column.

    Returns:
        The categorical columns user, attribute and value. Numbers are binned.
    """
    columns = rename_to_known(users.columns, [*state.user_attributes, *state.unused_user_columns])
    tables, unused = [pd.DataFrame(columns=["user", "attribute", "value"], dtype=object)], []
    for name, cells in columns.items():
        values = kinds.drop_missing(cells)
        is_new = name not in state.unused_user_columns or get_configured_kind(name, options)
        if values.empty:
            summary.add_column("users", name, "not used", "empty")
            continue
        if name not in state.user_attributes and is_new:
            role, description = _fit_user_column(name, values, options, state)
            summary.add_column("users", name, role, description, values.iloc[0])
        if (column := state.user_attributes.get(name)) is None:
            unused.append(name)
            continue
        stored_spellings = column.spellings
        result = attributes.extract_attribute_values(values, column)
        counts = result.value_counts()
        common = set(counts.index[counts >= MIN_USERS_PER_STORED_VALUE])
        column.spellings = {k: v for k, v in column.spellings.items() if v in common}
        column.spellings |= stored_spellings
        rows = {"user": result.index, "attribute": column.relation, "value": result.to_numpy()}
        tables.append(pd.DataFrame(rows))
    state.unused_user_columns = [*dict.fromkeys([*state.unused_user_columns, *unused])]
    if unused:
        summary.notes.append(f"User columns that are not attributes: {', '.join(unused)}")
    return pd.concat(tables, ignore_index=True).astype("category")
