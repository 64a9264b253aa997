"""Working out how many workers fit on this machine, and how many fit beside a case of a given size."""

from dataclasses import dataclass

from numdiff.capture.machine import available_memory, core_count
from numdiff.capture.protocol import CapturePlan, SizeEstimate, WorkerMemory

# What a worker takes beyond what it held when it had imported the kernels: the compilers on the host, and the context
# and the libraries' workspaces on a GPU.
_GROWTH_BYTES = 1 << 30
# A running case holds its results for each repeat, and the float64 copies of its inputs, beside what it will store.
_PEAK_PER_STORED_BYTE = 4


@dataclass(frozen=True)
class Capacity:
    """What the workers of one capture have to share."""

    cores: int
    threads: int  # How many cores one worker keeps busy.
    host_bytes: int
    devices: int
    worker: WorkerMemory

    @classmethod
    def of_this_machine(cls, plan: CapturePlan, devices: int) -> "Capacity":
        # On a CPU the bits of a sum depend on the number of threads, so no worker gets fewer than it would alone.
        on_cpu = plan.environment["device"]["type"] == "cpu"
        threads = plan.environment["cpu"]["threads"] if on_cpu else 1
        return cls(core_count(), threads, available_memory(), devices, plan.worker_memory)

    def default_workers(self) -> int:
        """Return as many workers as have cores, while leaving half of the memory to their cases."""
        return max(min(self.cores // self.threads, self._fitting(0) // 2), self.devices)

    def workers_beside(self, case: SizeEstimate) -> int:
        """Return how many workers there is memory for if each runs a case of this size."""
        return self._fitting(_PEAK_PER_STORED_BYTE * case.stored_bytes)

    def _fitting(self, case_bytes: int) -> int:
        on_host = self.host_bytes // (self.worker.host + _GROWTH_BYTES + case_bytes)
        if self.worker.device_free is None:
            return on_host
        room = self.worker.device_free + self.worker.device
        return min(on_host, room // (self.worker.device + _GROWTH_BYTES + case_bytes) * self.devices)
