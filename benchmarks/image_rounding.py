"""The change in image scores when the backbone rounds differently, as on another device.

python benchmarks/image_rounding.py DIRECTORY

DIRECTORY has the MVTec layout. It trains on a quarter of `train` and scores a third of `test`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import oddmill


def perturb_weights(graph: bytes) -> bytes:
    model = onnx.load_from_string(graph)
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size > 100:
            perturbed = weights * (1 + 2e-7 * rng.normal(size=weights.shape))
            tensor.CopyFrom(numpy_helper.from_array(perturbed.astype(np.float32), tensor.name))
    return model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in sorted(directory.glob("train/*/*"))[::4]:
            shutil.copy(path, temporary_directory)
        scorer = oddmill.fit(temporary_directory, training={"candidates": ["default"]})
    graphs = scorer._graphs | {"backbone": perturb_weights(scorer._graphs["backbone"])}
    images = sorted(directory.glob("test/*/*"))[::3]
    before = scorer.score(images)
    after = scorer.from_manifest(scorer.manifest, graphs).score(images)
    differences = after["score"] - before["score"]
    margin = scorer.threshold - np.median(scorer.manifest.calibration.scores)
    print(
        f"Score change on {len(images)} images: mean {differences.mean():.3f},"
        f" standard deviation {differences.std():.2f}, maximum {differences.abs().max():.2f}."
        f" The threshold is {margin:.2f} above the"
        f" median. Flags changed: {(before['is_anomaly'] != after['is_anomaly']).sum()}."
    )


if __name__ == "__main__":
    main()
