"""Finds the files of a Hugging Face data set's split.

The `datasets` library guesses the types of CSV and JSON values, so that 007 becomes 7. Its Parquet reader reads ahead
on threads that abort the process if they outlive the interpreter. So it only lists such files, and we read them.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...extras import needed
from ...files import write_whole
from ...settings import require
from ..shards.manifest import digest

#: The names of the library's builders for the formats that we read ourselves.
OWN_FORMATS = ("csv", "json", "parquet")
#: The options of a data set's card that `ReadOptions` covers, or that cannot change a value.
_KNOWN_OPTIONS = {"sep", "delimiter", "names", "column_names", "quoting", "field", "features", "columns"}
_KNOWN_OPTIONS |= {"batch_size", "chunksize", "keep_default_na", "na_filter"}


@dataclass(frozen=True)
class ReadOptions:
    """What a data set's card says about the layout of its files."""

    delimiter: str | None = None
    #: The names of the columns of a table that has no header.
    columns: list[str] | None = None
    #: One of the `csv` module's QUOTE constants.
    quoting: int = 0
    #: The key under which a JSON file holds its list of rows.
    list_key: str | None = None


@dataclass(frozen=True)
class DataFiles:
    paths: list[str]
    options: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class DataSetSplit:
    name: str
    subset: str | None
    split: str
    revision: str | None

    @contextmanager
    def opening(self, advice: str = "") -> Iterator[Any]:
        """Yield the `datasets` module, and name the data set in any error."""
        datasets = needed("datasets")
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report the name to a host other than the Hub.
        try:
            yield datasets
        except Exception as error:  # From the Hub's client, its HTTP library or the data set's own card.
            raise InputError(f"cannot open the data set {self.name}: {error}{advice}") from None

    def builder(self, datasets: Any) -> Any:
        return datasets.load_dataset_builder(self.name, self.subset, revision=self.revision)

    def files(self, builder: Any) -> DataFiles | None:
        """Return the split's files, or None if only the library reads their format."""
        if builder.name not in OWN_FORMATS:
            return None
        config, splits = builder.config, builder.config.data_files
        require(self.split in splits, f"it has no split {self.split}, only {', '.join(map(str, splits))}")
        general, defaults = {each.name for each in fields(needed("datasets").BuilderConfig)}, type(config)()
        for key in sorted({each.name for each in fields(config)} - general - _KNOWN_OPTIONS):
            is_default = getattr(config, key) == getattr(defaults, key)
            require(is_default, f"its card sets {key}, which is not supported; download its files and name them")
        given = vars(config)
        options = ReadOptions(given.get("sep"), given.get("names"), given.get("quoting", 0), given.get("field"))
        return DataFiles(list(splits[self.split]), options)

    def downloaded_files(self, datasets: Any) -> DataFiles | None:
        """Return local copies of the split's files. Without a network, return those of the last download."""
        if os.path.isdir(self.name):
            return self.files(self.builder(datasets))
        listing = Path(datasets.config.HF_DATASETS_CACHE, "ncp", f"{digest(asdict(self))}.json")
        try:
            builder = self.builder(datasets)
            is_offline = builder.name == "cache"  # The library has fallen back on its converted copy.
            is_guessed = is_offline and builder.info.builder_name in ("csv", "json")
            if is_guessed or (is_offline and listing.exists()):
                raise ConnectionError("its original files are not in the cache")
        except OSError:
            if not listing.exists():
                raise
            kept = json.loads(listing.read_bytes())
            return DataFiles(kept["paths"], ReadOptions(**kept["options"]))
        if (files := self.files(builder)) is None:
            return None
        files = DataFiles(list(map(str, datasets.DownloadManager().download(files.paths))), files.options)
        if not listing.exists() or json.loads(listing.read_bytes()) != asdict(files):
            listing.parent.mkdir(parents=True, exist_ok=True)
            write_whole(listing, json.dumps(asdict(files)))
        return files

    def chosen_by_guess(self, datasets: Any) -> list[str] | None:
        """Return the files of all splits, if this is a local folder with no card that lists them."""
        from huggingface_hub import DatasetCard

        card = Path(self.name, "README.md")
        if not os.path.isdir(self.name) or (card.is_file() and DatasetCard.load(card).data.get("configs")):
            return None
        return [path for paths in self.builder(datasets).config.data_files.values() for path in paths]
