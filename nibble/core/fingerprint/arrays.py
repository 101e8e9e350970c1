"""Fingerprints the contents of arrays, tensors and tables, without importing their libraries."""

import hashlib
import sys
from typing import Any

from nibble.core.fingerprint.manifest import Json, TooLargeError, tagged

MAX_BYTES = 256 * 2**20  # about half a second of hashing


def array_digest(value: Any) -> Json | None:
    """Returns the dtype, shape and SHA-256 of a NumPy array or torch tensor as JSON, or None for any other value.

    An array of Python objects gives None too. Raises `TooLargeError` if the data is over `MAX_BYTES`.
    """
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        _check_size(value.numel() * value.element_size())
        # Viewed as bytes because NumPy has no bfloat16.
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        _check_size(value.nbytes)
        data = value.tobytes()
    else:
        return None
    kind = f"{value.dtype}{list(value.shape)}"
    return tagged("digest", type=kind, sha256=hashlib.sha256(data).hexdigest())


def table_columns(value: Any, most_cells: int) -> dict[str, object] | None:
    """Returns the columns of a pandas, Arrow or `datasets` table as Python lists, or None for any other value.

    Raises `TooLargeError` if the table has more than `most_cells` cells.
    """
    pandas, arrow, datasets = (sys.modules.get(name) for name in ("pandas", "pyarrow", "datasets"))
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        if value.size > most_cells:
            raise TooLargeError
        frame = value.to_frame() if isinstance(value, pandas.Series) else value
        return {"index": frame.index.tolist(), "columns": [[name, c.tolist()] for name, c in frame.items()]}
    if arrow and isinstance(value, arrow.Table):
        export = value.to_pydict
    elif datasets and hasattr(datasets, "Dataset") and isinstance(value, datasets.Dataset):
        export = value.to_dict
    else:
        return None
    if value.num_rows * value.num_columns > most_cells:
        raise TooLargeError
    return {"columns": [list(column) for column in export().items()]}


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError
