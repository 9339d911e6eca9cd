"""anomalib's PatchCore on an image dataset, for image_detection.py.

It needs torchvision, and therefore a separate environment. For speed, the backbone is ResNet-50
instead of the default Wide ResNet-50, and the memory bank keeps 1% of the patches instead of 10%.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def iter_batches(directory: Path) -> object:
    paths = sorted(directory.glob("*/*"))
    for start in range(0, len(paths), 8):
        images = [Image.open(p).convert("RGB").resize((224, 224)) for p in paths[start:][:8]]
        yield ((torch.tensor(np.stack(images)) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


@torch.no_grad()
def main() -> None:
    directory = Path(sys.argv[1])
    model = PatchcoreModel(["layer2", "layer3"], "resnet50.a1_in1k").train()
    model.feature_extractor.eval()
    for batch in iter_batches(directory / "train"):
        model(batch)
    model.subsample_embedding(0.01)
    model.eval()
    start_time = time.perf_counter()
    scores = torch.cat(
        [model(batch).pred_score.flatten() for batch in iter_batches(directory / "test")]
    )
    images_per_second = len(scores) / (time.perf_counter() - start_time)
    print(json.dumps({"scores": scores.tolist(), "speed": images_per_second}))


if __name__ == "__main__":
    main()
