"""Device selection, seeding and deterministic kernels."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")

# Below both limits, a step takes a few milliseconds on one core: a GPU's kernel launch overhead.
_MIN_GPU_BATCH_VALUES = 2**18
_MIN_GPU_MULTIPLICATIONS = 2**26


def select_device(network: nn.Module, batch: Tensor) -> torch.device:
    """Return CUDA if it is available and `network` or `batch` is large, and otherwise the CPU.

    The choice uses sizes and not timings, so that it is reproducible on one machine.
    """
    multiplication_count = len(batch) * sum(weight.numel() for weight in network.parameters())
    is_large = (
        batch.numel() >= _MIN_GPU_BATCH_VALUES or multiplication_count >= _MIN_GPU_MULTIPLICATIONS
    )
    return torch.device("cuda") if is_large and torch.cuda.is_available() else CPU


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their state on exit.

    A bare `fork_rng` would initialise CUDA on every GPU, and `manual_seed` would reseed them all.
    """
    is_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if is_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if is_gpu:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def use_deterministic_kernels() -> Iterator[None]:
    """Make GPU reductions deterministic, and disable TF32 to match the graph's float32."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # Strict mode rejects `grid_sample`, which is nondeterministic only in an unused gradient.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "grid_sampler.* does not have a deterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch.cuda.empty_cache()
