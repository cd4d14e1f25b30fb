"""The device: which one, what it is fast at, and its random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import InputError


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def named_device(name: str | None) -> torch.device:
    """The device that a user asked for, or else the default."""
    if name is None:
        return default_device()
    kind = default_device().type
    present = ["cpu"]
    if kind != "cpu":
        present += [kind, *(f"{kind}:{index}" for index in range(torch.accelerator.device_count()))]
    if name not in present:
        raise InputError(f"There is no device {name!r} here, only {', '.join(present)}.")
    return torch.device(name)


def fast_at_bf16(device: torch.device | None = None) -> bool:
    """Whether the device (by default the one Trainer picks) has bf16 instructions. Without them bf16 is slower."""
    device = device or default_device()
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def seed_device(seed: int, device: torch.device) -> None:
    """Seed the CPU and one device. `torch.manual_seed` visits every kind of device, which takes a millisecond."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        is_one_of_several = torch.accelerator.device_count() > 1  # `manual_seed` seeds the current one
        with torch.accelerator.device_index(device.index if is_one_of_several else None):
            torch.get_device_module(device).manual_seed(seed)


@contextmanager
def own_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers from a seed, which leave the caller's as they were."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_device(seed, device)
        yield
