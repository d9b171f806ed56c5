"""A global setting and a private name of `datasets` 5.2, for loading data sets from the hub."""

from typing import Any


def disable_download_counts() -> None:
    """Stop `datasets` from reporting each load to a counter that is not on the hub. Only a global setting does so."""
    import datasets  # slow to import, and most runs do without

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def fingerprint(dataset: Any) -> str:
    """Return a hash that changes whenever a `Dataset`'s rows do. The only public way is to read every row."""
    return str(dataset._fingerprint)
