"""The training loop of all networks: seeded, with device selection and early stopping."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from oddmill.encoders.devices import CPU, select_device, use_deterministic_kernels, use_seed
from oddmill.errors import TrainingError

_EVALUATION_COUNT = 12
_EARLY_STOPPING_EVALUATIONS = 4


class Network(nn.Module):
    """A network with its own pretext task.

    It may train on a GPU. Every tensor that it stores must be a parameter or a buffer, and every
    tensor that `loss` creates must be an index or be on the device of the batch.
    """

    def loss(self, batch: Tensor) -> Tensor:
        """Return the scalar pretext loss of `batch`."""
        raise NotImplementedError


@dataclass
class LossHistory:
    """The pretext loss at each evaluation. The first precedes training."""

    steps: list[int] = field(default_factory=list)
    training: list[float] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.LeakyReLU) -> nn.Sequential:
    """Return linear layers of the given `widths`, with `activation` between them."""
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(widths):
        layers += [nn.Linear(input_size, output_size), activation()]
    return nn.Sequential(*layers[:-1])


def train_network[N: Network](
    build: Callable[[], N],
    x: Tensor,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    max_holdout_rows: int = 256,
) -> tuple[N, LossHistory]:
    """Train a new network with Adam. If a GPU fails or runs out of memory, restart on the CPU.

    Args:
        build: Returns the untrained network, on the CPU.
        x: The training rows, on the CPU.
        max_holdout_rows: The maximum number of rows to hold out for early stopping.

    Returns:
        The network on the CPU, with the weights of its lowest held-out loss, and its history.

    Raises:
        TrainingError: The loss is not finite.
    """
    optimize = partial(
        _optimize_network, steps=steps, batch_size=batch_size, learning_rate=learning_rate
    )
    held_out_count = min(len(x) // 8, max_holdout_rows) if len(x) >= 32 else 0
    with use_seed(seed):
        network = build()
        device = select_device(network, x[:batch_size])
        if device == CPU:
            return optimize(network, x, held_out_count, CPU)
    try:
        with use_seed(seed, device), use_deterministic_kernels():
            return optimize(build(), x, held_out_count, device)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"GPU training failed; retrying on the CPU: {reason}", stacklevel=2)
    with use_seed(seed):
        return optimize(build(), x, held_out_count, CPU)


@torch.enable_grad()
def _optimize_network[N: Network](
    network: N,
    x: Tensor,
    held_out_count: int,
    device: torch.device,
    steps: int,
    batch_size: int,
    learning_rate: float,
) -> tuple[N, LossHistory]:
    """Train `network`. Rows move to `device` one batch at a time, so `x` need not fit there."""
    x = x[torch.randperm(len(x))]
    held_out = x[:held_out_count] if held_out_count else x
    x = x[held_out_count:]
    history = LossHistory()
    best_loss = math.inf
    best_state: dict[str, Tensor] = {}
    evaluations_since_best = 0
    try:
        optimizer = _Adam(network.to(device))
        for step in range(steps + 1):
            if step:
                indices = (
                    torch.randint(len(x), (batch_size,)) if len(x) > batch_size else slice(None)
                )
                rate_factor = min(step / 10, 1) * min(1, 0.05 + 2.5 * (1 - step / steps))
                optimizer.step(
                    network.train().loss(x[indices].to(device)), learning_rate * rate_factor
                )
            if step % math.ceil(steps / _EVALUATION_COUNT) and step < steps:
                continue
            loss = _evaluate_loss(network, held_out.to(device))
            history.steps.append(step)
            history.held_out.append(loss)
            history.training.append(_evaluate_loss(network, x[: len(held_out)].to(device)))
            if not math.isfinite(loss + history.training[-1]):
                raise TrainingError(
                    f"training diverged: the held-out loss is {loss} at step {step}",
                    code="non_finite_loss",
                )
            evaluations_since_best += 1
            if step and loss < best_loss:
                best_loss = loss
                evaluations_since_best = 0
                best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
            if evaluations_since_best > _EARLY_STOPPING_EVALUATIONS:
                break
        network.load_state_dict(best_state)
    finally:
        # Also after a failure, because the network may contain shared modules.
        network.cpu()
    return network.eval().requires_grad_(False), history


def _evaluate_loss(network: Network, rows: Tensor) -> float:
    """Return the loss under a fixed seed, so that evaluations are comparable."""
    with use_seed(0, rows.device), torch.no_grad():
        return network.eval().loss(rows).item()


class _Adam:
    """A wrapper of torch's functional Adam.

    `torch.optim.Adam` imports the compiler, which takes longer than training most of these
    networks.
    """

    def __init__(self, network: nn.Module) -> None:
        self.weights: list[Tensor] = list(network.parameters())
        self.first_moments = [torch.zeros_like(weight) for weight in self.weights]
        self.second_moments = [torch.zeros_like(weight) for weight in self.weights]
        self.step_counts = [torch.zeros((), device=weight.device) for weight in self.weights]

    def step(self, loss: Tensor, learning_rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            adam(
                self.weights,
                [gradient.contiguous() for gradient in gradients],
                self.first_moments,
                self.second_moments,
                [],
                self.step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
