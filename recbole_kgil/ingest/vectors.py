"""Item vectors, from a column of float lists or from a text encoder."""

import logging
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.tables import ItemVectorTable
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest import kinds
from recbole_kgil.ingest.readers.cells import cast_to_text, is_missing
from recbole_kgil.ingest.source_table import SourceTable

MAX_TEXT_CHARACTERS = 2000  # encoders truncate their input to fewer tokens than this
_FLOAT_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"

logger = logging.getLogger(__name__)


def _parse_float_lists(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's element count, and all elements, with NaN for one that is no number."""
    value_type = getattr(chunk.type, "value_type", pa.null())
    if pa.types.is_nested(chunk.type) and pa.types.is_floating(value_type):
        lists, elements = chunk, chunk.flatten()
    else:
        texts = cast_to_text(pa.chunked_array([chunk])).combine_chunks()
        texts = pc.utf8_trim(texts, "[]{}() \t\r\n")
        texts = pc.if_else(is_missing(texts), None, texts)
        lists = pc.split_pattern_regex(texts, r"[\s,;|]+")
        elements = lists.flatten()
        elements = pc.if_else(pc.match_substring_regex(elements, _FLOAT_PATTERN), elements, "nan")
    counts = pc.list_value_length(lists).fill_null(0).to_numpy()
    return counts, np.asarray(elements.cast(pa.float32()))


def parse_vector_column(table: SourceTable, column: str, dimension: int | None) -> np.ndarray:
    """Parse a column of float lists.

    Args:
        table: The item table.
        column: Typed lists, or text such as `[0.1, 0.2]` or `0.1 0.2`.
        dimension: The required length. None takes the most frequent one.

    Returns:
        (rows, dimension) float32, with a zero row for a missing cell.

    Raises:
        DataError: If a cell has another length, or an element that is not a finite number.
    """
    chunks = map(_parse_float_lists, table.table[column].chunks)
    counts, elements = map(np.concatenate, zip(*chunks, strict=True))
    is_present = counts > 0
    if dimension is None:
        dimension = int(np.bincount(counts[is_present], minlength=1).argmax())
    cause = f"{column} must be a vector of {dimension} finite numbers, but is {{}}"
    table.reject_first_invalid_row(is_present & (counts != dimension), cause, column)
    matrix = np.zeros((len(table), dimension), np.float32)
    matrix[is_present] = elements.reshape(is_present.sum(), dimension)
    table.reject_first_invalid_row(np.asarray(~np.isfinite(matrix).all(axis=1)), cause, column)
    return matrix


def build_item_texts(columns: Sequence[pd.Series]) -> pd.Series:
    """Return one text per item: its distinct values in `columns`, in order, as sentences."""
    values = pd.concat([kinds.join_paragraphs(column) for column in columns])
    values = values[~pd.MultiIndex.from_arrays([values.index, values]).duplicated()]
    values = values.str.replace("|", ", ", regex=False)
    return values.groupby(level=0, sort=False).agg(". ".join).str[:MAX_TEXT_CHARACTERS]


def encode_texts(texts: pd.Series, model_name: str) -> ItemVectorTable:
    """Encode `texts`, indexed by item, to unit vectors with a sentence-transformers model.

    Raises:
        OptionError: If sentence-transformers is not installed, or the model cannot be loaded.
    """
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise OptionError(
            f"text_encoder={model_name} needs sentence-transformers:"
            " pip install 'recbole-kgil[text]'."
        ) from None
    try:
        model = SentenceTransformer(model_name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        raise OptionError(
            f"text_encoder={model_name} cannot be loaded: {cause}. Pass the name of a"
            " sentence-transformers model, or its directory."
        ) from None
    codes, distinct_texts = pd.factorize(texts)
    logger.info("Encoding %d item texts with %s", len(distinct_texts), model_name)
    matrix = model.encode(
        list(distinct_texts), normalize_embeddings=True, show_progress_bar=sys.stderr.isatty()
    )
    return ItemVectorTable(texts.index, np.asarray(matrix, np.float32)[codes])


def concatenate_vectors(
    blocks: Mapping[str, ItemVectorTable], dimensions: Mapping[str, int]
) -> ItemVectorTable | None:
    """Concatenate the vectors of several sources for each item.

    Args:
        blocks: The vectors of each source that is present.
        dimensions: The width of every source, in order. With more than one source, each block is
            scaled to unit length, so that all have the same influence on a cosine.

    Returns:
        The items with a non-zero vector, or None if there is none.

    Raises:
        DataError: If a block does not have its width in `dimensions`.
    """
    if not blocks:
        return None
    ids = pd.Index(pd.unique(np.concatenate([block.ids for block in blocks.values()])), object)
    matrix, start = np.zeros((len(ids), sum(dimensions.values())), np.float32), 0
    for name, dimension in dimensions.items():
        if name in blocks:
            block_ids, block = blocks[name]
            if block.shape[1] != dimension:
                raise DataError(
                    f"{name} gives vectors of {block.shape[1]} numbers, but the run's have"
                    f" {dimension}. Convert and train again."
                )
            if len(dimensions) > 1:
                block = block / np.linalg.norm(block, axis=1, keepdims=True).clip(1e-30)
            matrix[ids.get_indexer(block_ids), start : start + dimension] = block
        start += dimension
    has_vector = matrix.any(axis=1)
    if not has_vector.all():
        ids, matrix = ids[has_vector], matrix[has_vector]
    return ItemVectorTable(ids, matrix) if len(ids) else None
