"""Prefect stores a run's parameters and shows them, so a URL with credentials is refused before a run exists.

With the types below in a flow's schema, the server does that for every run of a deployment.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from stainops.errors import SetupError
from stainops.features.options import FeatureOptions
from stainops.settings import Settings
from stainops.storage.location import CREDENTIALS_IN_URL
from stainops.tiles.options import TileOptions

_ADVICE = "must not hold credentials or a query; set them in the worker's environment"
_PATTERN = rf"{CREDENTIALS_IN_URL}|^\w+:[^@]*@[\w.-]+:\d+$"  # the last is a login before host:port
_PLAIN: dict[str, Any] = {"not": {"description": f"A URL {_ADVICE}", "type": "string", "pattern": _PATTERN}}
_FIELDS: dict[str, Any] = {"patternProperties": {".": _PLAIN | {"items": _PLAIN}}}

PlainUrl = Annotated[str, Field(json_schema_extra=_PLAIN)]
PlainSettings = Annotated[Settings, Field(json_schema_extra=_FIELDS)]
PlainTiles = Annotated[TileOptions | None, Field(json_schema_extra=_FIELDS)]
PlainFeatures = Annotated[FeatureOptions | None, Field(json_schema_extra=_FIELDS)]


def refuse_credentials(parameters: Mapping[str, Any]) -> None:
    """Raise if any value, at any depth, is a URL with credentials. The error does not repeat it."""
    for name, value in parameters.items():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Mapping):
                refuse_credentials(part)
            elif isinstance(part, str) and re.search(_PATTERN, part):
                raise SetupError(f"{name} {_ADVICE}")
