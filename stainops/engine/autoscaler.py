"""Tell a cluster's autoscaler how many CPUs or GPUs the work could use."""

from collections.abc import Mapping

from ray.autoscaler.sdk import request_resources

from stainops.engine.ray_internals import refused_request

_FIRST_LIMIT = 1000  # Ray lists a request CPU by CPU, so a larger cluster is reached by doubling.


class Demand:
    """The standing request to the autoscaler, which never exceeds `workers`.

    Ray's autoscaler v2 ignores a request that it cannot meet in full, and does not publish its limits. So
    after a refusal, the request lies halfway between what the cluster has and what was refused.
    """

    def __init__(self, workers: int | None) -> None:
        self._workers = workers
        self._refused: dict[str, int] = {}
        self._asked = (0, 0)

    def update(self, wanted: int, present: Mapping[str, float], *, gpus: bool) -> None:
        """Ask for `wanted` CPUs. With `gpus`, each comes with a GPU, unless the cluster can have none."""
        refused = refused_request()
        if refused[name := "GPU" if "GPU" in refused else "CPU"]:
            self._refused[name] = min(refused[name], self._refused.get(name, refused[name]))
        wanted = min(wanted, self._workers or wanted)
        gpu_count = self._feasible("GPU", wanted, present) if gpus else 0
        self._ask(gpu_count or self._feasible("CPU", wanted, present), gpu_count)

    def withdraw(self) -> None:
        self._ask(0, 0)

    def _feasible(self, name: str, wanted: int, present: Mapping[str, float]) -> int:
        has, refused = int(present.get(name, 0)), self._refused.get(name, 0)
        return min(wanted, (has + refused) // 2 if refused > has else max(2 * has, _FIRST_LIMIT))

    def _ask(self, cpus: int, gpus: int) -> None:
        if (cpus, gpus) != self._asked:
            request_resources(num_cpus=cpus, bundles=[{"GPU": 1}] * gpus)
            self._asked = cpus, gpus
