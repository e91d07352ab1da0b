"""Detection of new rows whose ids plainly do not match those of a run."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import DataError

MIN_UNMATCHED_ITEMS = 50  # distinct items, none of them known, at which rows are refused
_OVERRIDE_HINT = "If the ids are right, pass --check_ids=false."


def _normalize_ids(ids: pa.Array) -> pa.Array:
    """Remove what a spreadsheet may change: letter case, leading zeros and a trailing ".0"."""
    ids = pc.if_else(pc.ends_with(ids, ".0"), pc.utf8_slice_codeunits(ids, 0, -2), ids)
    return pc.utf8_ltrim(pc.utf8_lower(ids), "0")


def find_near_matches(ids: IdMap, known: IdMap) -> dict[str, str]:
    """Map each of `ids` to a `known` id that is equal but for case, leading zeros or ".0"."""
    if not len(ids) or not len(known):
        return {}
    normalized, candidates = _normalize_ids(ids.arrow), _normalize_ids(known.arrow)
    is_candidate = pc.and_(pc.is_in(candidates, normalized), pc.not_equal(known.arrow, ""))
    found = pc.index_in(normalized, candidates.filter(is_candidate))
    matches = known.arrow.filter(is_candidate).take(found).to_pylist()
    return {text: match for text, match in zip(ids, matches, strict=True) if match is not None}


def _select_unknown(ids: IdMap, known: IdMap) -> IdMap:
    shared = known.arrow.filter(pc.is_in(known.arrow, ids.arrow))
    return IdMap(ids.arrow.filter(pc.invert(pc.is_in(ids.arrow, shared))))


def _check_spelling(unknown: IdMap, known: IdMap, kind: str) -> None:
    matches = find_near_matches(unknown, known)
    if not matches or 2 * len(matches) < len(unknown):
        return
    if pc.count_distinct(_normalize_ids(known.arrow)).as_py() < len(known) - known.is_blank.sum():
        return  # the run itself has distinct ids that differ only in this way
    given, stored = next(iter(matches.items()))
    raise DataError(
        f"{len(matches):,} new {kind} ids differ from the run's only by leading zeros, letter"
        f" case or .0, such as {given} and {stored}. Export the column as text. {_OVERRIDE_HINT}"
    )


def check_ids_match(snapshot: Snapshot, inter: pd.DataFrame, has_item_table: bool) -> None:
    """Refuse new events whose ids were swapped or reformatted, or belong to another catalogue.

    Args:
        snapshot: The data that a run serves.
        inter: The new rows.
        has_item_table: Whether the update also describes items, so that all may be new.

    Raises:
        DataError: If the ids of `inter` plainly do not match those of `snapshot`.
    """
    if inter.empty:
        return
    users, items = (IdMap(pd.unique(inter[kind])) for kind in ("user", "item"))
    new_users = _select_unknown(users, snapshot.users)
    new_items = _select_unknown(items, snapshot.items)
    # How much more of each column would be known if the two were swapped.
    user_gain = (len(new_users) - len(_select_unknown(users, snapshot.items))) / len(users)
    item_gain = (len(new_items) - len(_select_unknown(items, snapshot.users))) / len(items)
    if min(user_gain, item_gain) > 0 and user_gain + item_gain >= 1:
        raise DataError(
            "The user and item columns look swapped: the users are items of the run, and the items"
            f" are its users. Name them with --user_column and --item_column. {_OVERRIDE_HINT}"
        )
    _check_spelling(new_users, snapshot.users, "user")
    _check_spelling(new_items, snapshot.items, "item")
    if len(new_items) == len(items) >= MIN_UNMATCHED_ITEMS and not has_item_table:
        raise DataError(
            f"None of the {len(items):,} items of the new rows is in the run: they look like"
            f" {items[0]}, and the run's like {snapshot.items[1]}. {_OVERRIDE_HINT}"
        )
