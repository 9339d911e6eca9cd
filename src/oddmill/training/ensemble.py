"""The modules that combine fitted encoders and detectors, for scoring and export."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.weighted_sum import compute_weighted_sum
from oddmill.training.candidates import EnsembleMember


class MemberPipeline(nn.Sequential):
    """Applies `modules` in sequence to the model input `input_name`."""

    def __init__(self, input_name: str, *modules: nn.Module) -> None:
        super().__init__(*modules)
        self.input_name = input_name

    def with_module(self, module: nn.Module) -> MemberPipeline:
        """Return a new pipeline that ends with `module`."""
        return MemberPipeline(self.input_name, *self, module).eval()


class WeightedEnsemble(nn.Module):
    """Combines the outputs of `members`. Its inputs are in the order of `input_names`.

    `score` is the weighted sum of their scores, and `map` combines the anomaly maps of those that
    have one. Any other output comes from the first member that has it.
    """

    def __init__(self, members: list[tuple[MemberPipeline, float]]) -> None:
        super().__init__()
        self.members = members
        self.chains = nn.ModuleList(pipeline for pipeline, _ in members)
        self.input_names = sorted({pipeline.input_name for pipeline, _ in members}, reverse=True)
        self.eval()

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        scores: list[tuple[Tensor, float]] = []
        maps: list[tuple[Tensor, float]] = []
        extra_outputs: dict[str, Tensor] = {}
        for pipeline, weight in self.members:
            result = pipeline(inputs[self.input_names.index(pipeline.input_name)])
            for name, output in (result if isinstance(result, dict) else {"score": result}).items():
                if name == "score":
                    scores.append((output, weight))
                elif name == "map":
                    maps.append((output, weight))
                else:
                    extra_outputs.setdefault(name, output)
        outputs = {"score": compute_weighted_sum(scores), **extra_outputs}
        if maps:
            outputs["map"] = self._combine_maps(maps)
        return outputs

    def _combine_maps(self, maps: list[tuple[Tensor, float]]) -> Tensor:
        """Add weighted `maps` at the largest resolution, scaled to the weight of all members."""
        shapes = (anomaly_map.shape[1:] for anomaly_map, _ in maps)
        grid = [int(side) for side in max(shapes, key=tuple)]
        scale = sum(weight for _, weight in self.members) / sum(weight for _, weight in maps)
        resized = [
            weight * functional.interpolate(anomaly_map[:, None], grid)[:, 0]
            for anomaly_map, weight in maps
        ]
        return scale * torch.stack(resized).sum(0)


class _ExcessScore(nn.Module):
    def __init__(self, detector: nn.Module, threshold: float) -> None:
        super().__init__()
        self.detector = detector
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        return (self.detector(x) - self.threshold).relu()


def apply_min_quantile(module: nn.Module, member: EnsembleMember, detector: Any) -> nn.Module:
    """Limit `module` to its excess over `member.min_quantile` of `detector`'s training scores."""
    if not member.min_quantile:
        return module
    return _ExcessScore(module, float(np.quantile(detector.training_scores_, member.min_quantile)))
