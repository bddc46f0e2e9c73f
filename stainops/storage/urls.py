"""What users type for a place: a path, or a URL that holds no secret."""

import os
import re
from pathlib import Path

import fsspec

from stainops.errors import SetupError
from stainops.storage import azure

# A login before the host; one whose password has a slash, as half of all AWS secrets do; a signed link.
# Azure's abfs://container@account holds none.
CREDENTIALS_IN_URL = r"(?<!abfs)(?<!abfss)://[^/]*@|://[^/:\[]*:(?!\d+/)[^@]*@|https?://.*\?"
_EXTRAS = dict.fromkeys(("gs", "gcs"), "gcs") | dict.fromkeys(azure.PROTOCOLS, "azure")


def split_url(text: str) -> tuple[str, str]:
    """The protocol and the path. A local path becomes absolute, under the protocol "file"."""
    protocol, separator, rest = text.partition("://")
    if not separator or protocol in ("file", "local"):
        return "file", os.path.abspath(Path(rest or text).expanduser())  # noqa: PTH100
    if re.search(CREDENTIALS_IN_URL, text):
        raise SetupError("a URL must not hold credentials or a query; set them in the environment")
    if protocol in ("s3", "s3a"):
        return "s3", rest.rstrip("/")
    try:
        fsspec.get_filesystem_class("az" if protocol in azure.PROTOCOLS else protocol)
    except (ValueError, ImportError) as error:
        cure = f"install the extra `stainops[{_EXTRAS[protocol]}]`" if protocol in _EXTRAS else error
        raise SetupError(f"cannot use {protocol}:// URLs: {cure}") from None
    return protocol, rest.rstrip("/")
