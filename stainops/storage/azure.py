"""Azure Blob Storage, through adlfs, and the places where that needs a hand."""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import fsspec
from fsspec.asyn import sync

from stainops.storage.remote import Remote

PROTOCOLS = ("az", "abfs", "abfss")


@dataclass(frozen=True)
class Azure(Remote):
    @property
    def endpoint(self) -> str:
        """The account, since a container's name is unique only within it."""
        return str(self._fs.service_client.account_name)

    def copy(self, path: str, target: str, size: int) -> None:
        super().copy(path, target, size)  # which only starts it
        blob = self._fs.service_client.get_blob_client(*self._fs.split_path(self._url(target))[:2])
        while (copy := sync(self._fs.loop, blob.get_blob_properties).copy).status == "pending":
            time.sleep(0.2)
        if copy.status != "success":
            raise OSError(f"the copy has {copy.status}: {copy.status_description}")

    def _kind(self) -> Any:
        return _taking_names_literally()


@cache
def _taking_names_literally() -> Any:
    """adlfs parses a path as a URL, and so would take `a#1.svs` and `a#2.svs` for one blob named `a`."""

    def strip_protocol(_: type, url: str) -> str:
        if url.startswith(tuple(f"{protocol}://" for protocol in PROTOCOLS)):
            url = url.partition("://")[2]
        host, slash, key = url.lstrip("/").partition("/")
        return host.partition("@")[0] + slash + key

    base = fsspec.get_filesystem_class("az")
    return type(base.__name__, (base,), {"_strip_protocol": classmethod(strip_protocol)})
