"""Nested arrays and JSON values in one safetensors file. Loading one executes no code."""

import json
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from recbole_kgil.errors import RunError
from recbole_kgil.files import atomic_write
from recbole_kgil.store.records import FORMAT_VERSION

MIN_MAPPED_BYTES = 1 << 24  # a smaller file is read into memory, and needs no open descriptor
_STRUCTURE = "structure"  # the tensor with the JSON document that refers to the other tensors
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}


def _compute_checksum(tensors: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}torch.{tensor.dtype}{tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).data, checksum)
    return f"{checksum:08x}"


def _extract_tensors(value: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Move the arrays of `value` to `tensors`, and return `value` with references to them."""
    if hasattr(value, "detach"):  # a PyTorch tensor; serving does not import PyTorch
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        tensors[name] = np.require(value, requirements="C")
        return {"__tensor__": name}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [_extract_tensors(inner, f"{name}/{at}", tensors) for at, inner in enumerate(value)]
    if isinstance(value, dict):
        return {key: _extract_tensors(value[key], f"{name}/{key}", tensors) for key in value}
    return value


def save_tensors(path: Path, values: dict[str, Any]) -> None:
    """Write `values` atomically, with the format version and a checksum.

    Args:
        path: The file to write.
        values: Dicts and lists of NumPy arrays, PyTorch tensors and JSON values.

    Raises:
        RunError: The write failed.
    """
    tensors: dict[str, np.ndarray] = {}
    structure = json.dumps(_extract_tensors(values, "", tensors)).encode()
    tensors[_STRUCTURE] = np.frombuffer(structure, np.uint8)
    metadata = {"format_version": str(FORMAT_VERSION), "crc32": _compute_checksum(tensors)}
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors would ignore the umask
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise RunError(f"Cannot write {path}: {error}.") from None
        os.chmod(temporary_path, mode)


def _map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Return views of a valid safetensors file, whose library could only return copies.

    The mapping is copy-on-write, so processes share its pages. A read-only mapping would make numba
    compile every kernel again, for read-only arrays.
    """
    if path.stat().st_size < MIN_MAPPED_BYTES:
        content = np.fromfile(path, np.uint8)
    else:
        content = np.asarray(np.memmap(path, np.uint8, "c"))
    data_start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:data_start].tobytes())
    del header["__metadata__"]
    return {
        name: np.frombuffer(
            content,
            _DTYPES[entry["dtype"]],
            count=math.prod(entry["shape"]),
            offset=data_start + entry["data_offsets"][0],
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def load_tensors(path: Path) -> dict[str, Any]:
    """Read a file that `save_tensors` wrote, and verify its checksum.

    Returns:
        The saved values, plus the file's "format_version" and "checksum". The arrays are writable,
        and those of a large file are memory-mapped.

    Raises:
        RunError: The file is missing, is damaged or has a newer format.
    """
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        version = int(metadata["format_version"])
        if version > FORMAT_VERSION:
            raise RunError(
                f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}."
                " Upgrade recbole-kgil."
            )
        tensors = _map_tensors(path)
        if (checksum := _compute_checksum(tensors)) != metadata["crc32"]:
            raise ValueError(f"its checksum is {checksum}, expected {metadata['crc32']}")
        values = json.loads(
            tensors[_STRUCTURE].tobytes(),
            object_hook=lambda node: tensors[node["__tensor__"]] if "__tensor__" in node else node,
        )
        return values | {"format_version": version, "checksum": checksum}
    except FileNotFoundError:
        raise RunError(f"{path} is missing. Pass a directory that a run wrote.") from None
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged, or is not a recbole-kgil file: {error}.") from None
