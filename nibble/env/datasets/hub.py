"""Loads a dataset by short name, Hugging Face id or folder, through the `datasets` library."""

import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nibble.core.errors import DatasetError
from nibble.core.extras import install
from nibble.core.tables import TABLE_SUFFIXES


class HubDataset(NamedTuple):
    id: str
    config: str | None = None
    evaluation: str | None = None  # the held-out set that goes with it


SHORT_NAMES = {
    "deepscaler": HubDataset("agentica-org/DeepScaleR-Preview-Dataset", evaluation="aime2024"),
    "aime2024": HubDataset("HuggingFaceH4/aime_2024"),
    "gsm8k": HubDataset("openai/gsm8k", "main"),
    "math500": HubDataset("HuggingFaceH4/MATH-500"),
}


def is_name(text: str) -> bool:
    """Returns whether `text` names a dataset for `load`: a short name such as `gsm8k`, a hub id or a folder.

    It returns False for what looks like a file's path, so that such a path is never sent to the hub.
    """
    name = text.partition(":")[0]
    if os.path.isfile(text) or Path(name).suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".gz", ".xlsx"):  # noqa: PTH113
        return False
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None and not Path(name).parent.is_dir()
    return name.lower() in SHORT_NAMES or is_id or os.path.isdir(name)  # noqa: PTH112


def default_evaluation(source: object) -> str | None:
    named = SHORT_NAMES.get(source.lower()) if isinstance(source, str) else None
    return named.evaluation if named else None


def choose_split(splits: Sequence[str], held_out: bool) -> str:
    usual = ("test", "validation") if held_out else ("train",)
    if chosen := next((split for split in usual if split in splits), splits[0] if len(splits) == 1 else None):
        return chosen
    raise DatasetError(f"has the splits {', '.join(splits)}; choose one, as in NAME:{splits[0]}")


def load(text: str, held_out: bool) -> Iterable[dict[str, Any]]:
    """Returns the rows of the dataset that `text` names, as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT.

    The default split is `train`, or `test` or `validation` if `held_out` is true. Raises `DatasetError` if the dataset
    or the split cannot be loaded.
    """
    name, *choices = [text] if Path(text).expanduser().is_dir() else text.split(":", 2)
    named = SHORT_NAMES.get(name.lower()) or HubDataset(str(Path(name).expanduser()))
    loaded = _fetch(name, named.id, choices[0] if len(choices) == 2 else named.config)
    if isinstance(loaded, dict):
        split = choices[-1] if choices else choose_split(list(loaded), held_out)
        if split not in loaded:
            raise DatasetError(f"{name} has no split {split!r}; its splits are {', '.join(loaded)}")
        loaded = loaded[split]
    elif choices:
        raise DatasetError(f"{name} has no splits; leave out :{choices[-1]}")
    rows: list[dict[str, Any]] = loaded.to_list()
    if named is SHORT_NAMES["gsm8k"]:  # its `answer` is a worked solution
        return [row | {"reference": row["answer"].rpartition("####")[2].strip()} for row in rows]
    return rows


def _fetch(name: str, source: str, config: str | None) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise DatasetError(f"{name} needs the datasets package; {install('train')}") from None
    try:
        if any(Path(source, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(source)
        return datasets.load_dataset(source, config)
    except Exception as error:  # noqa: BLE001 - the library, its parsers and its HTTP client share no base class
        cause = textwrap.shorten(str(error.__cause__ or error), 160, placeholder=" ...")
        fix = "name a file in it" if Path(source).is_dir() else "check the name, the network and your login"
        raise DatasetError(f"cannot load {name} ({cause}); {fix}, or download it and give the file") from None
