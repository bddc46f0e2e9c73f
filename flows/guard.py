"""When a flow is called from Python, Prefect stores the parameters first and validates them afterwards."""

from typing import Any, ParamSpec, TypeVar

from prefect import Flow

from flows.credentials import refuse_credentials

P = ParamSpec("P")
R = TypeVar("R")


def guarded(flow: Flow[P, R]) -> Flow[P, R]:
    """Make a flow, and any copy of it with other options, refuse credentials before they are sent."""
    flow.__class__ = _Guarded
    return flow


class _Guarded(Flow[P, R]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        serialized = super().serialize_parameters(parameters)
        refuse_credentials(serialized)
        return serialized

    def with_options(self, **options: Any) -> Flow[P, R]:
        return guarded(super().with_options(**options))
