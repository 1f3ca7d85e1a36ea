"""NVIDIA cards as XLA describes them, so that it can compile for one that is not there."""

from dataclasses import dataclass
from typing import Any

from jax.experimental import topologies

KIB, GIB = 1 << 10, 1 << 30


@dataclass(frozen=True)
class Card:
    """Figures from NVIDIA's data sheets. A core is a streaming multiprocessor."""

    name: str
    capability: tuple[int, int]
    cores: int
    lanes: int  # float32 units in a core
    threads: int  # at most, in a core
    shared_kib: tuple[int, int]  # in a core, and the most that one block may ask for
    l2_mib: int
    gigahertz: float
    memory_gib: int
    gigabytes_per_second: int

    def device(self) -> Any:
        """A device that programs can be compiled for, but not run on."""
        sizes = {
            "core_count": self.cores,
            "fpus_per_core": self.lanes,
            "clock_rate_ghz": self.gigahertz,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "registers_per_block_limit": 2**16,
            "registers_per_core_limit": 2**16,
            "shared_memory_per_block": 48 * KIB,
            "shared_memory_per_core": self.shared_kib[0] * KIB,
            "shared_memory_per_block_optin": self.shared_kib[1] * KIB,
            "l2_cache_size": self.l2_mib * KIB * KIB,
            "device_memory_size": self.memory_gib * GIB,
            "memory_bandwidth": self.gigabytes_per_second * 10**9,
            "runtime_version": '"13.0.0"',
            "dnn_version": '"9.19.0"',
            "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*self.capability),
        }
        target = f"""
            gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in sizes.items())} }}
            platform_name: "CUDA" device_description_str: "{self.name}"
            runtime_version {{ major: 13 }}
        """
        return topologies.get_topology_desc(self.name, "cuda", topology="1x1x1", target_config=target).devices[0]


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, (228, 227), 50, 1.98, 80, 3352),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, (164, 163), 40, 1.41, 40, 1555),
    "t4": Card("Tesla T4", (7, 5), 40, 64, 1024, (64, 64), 4, 1.59, 15, 320),
}
