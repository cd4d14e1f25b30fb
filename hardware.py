"""What this machine is fast at."""

import ctypes
import platform
from functools import cache

import torch


def fast_at_bf16(device: torch.device | None = None) -> bool:
    """Whether the device (by default the one Trainer picks) has bf16 instructions. Without them bf16 is slower."""
    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse this process's freed memory instead of returning it to the system.

    Otherwise each large tensor is mapped anew and zeroed page by page, which takes a quarter of a CPU training step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
