"""Runs the ONNX graphs of a video scorer, with adaptive sampling if it has a policy."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from oddmill.inference.onnx_session import OnnxSession
from oddmill.modalities.video.adaptive import (
    apply_sampling_levels,
    compute_max_due_interval,
    compute_sampling_plan,
)
from oddmill.modalities.video.decoding.windows import WindowBlock
from oddmill.parallel import map_parallel

type SessionOutputs = dict[str, np.ndarray]

MAP_OUTPUT_NAMES = ("heat", "surprise", "uncertainty")

_CHUNK_FRAMES = 32


class VideoInferenceSession:
    """The sessions of one scorer. `graphs` holds the `maps` graph and the optional policy."""

    def __init__(self, score_session: OnnxSession, graphs: dict[str, bytes]) -> None:
        self.score_session = score_session
        self._graphs = graphs
        self.policy_session = OnnxSession(graphs["scout"]) if "scout" in graphs else None

    @cached_property
    def maps_session(self) -> OnnxSession:
        return OnnxSession(self._graphs["maps"])

    def run_windows(self, session: OnnxSession, windows: np.ndarray) -> SessionOutputs:
        """Run `session` on each window independently, without reusing scores between frames."""
        if self.policy_session:
            windows = apply_sampling_levels(
                windows, compute_sampling_plan(self.policy_session, windows).levels
            )
        return _run_in_chunks(session, windows)

    def run_blocks(
        self, blocks: Iterable[WindowBlock], with_maps: bool = False, ahead: bool = True
    ) -> Iterator[SessionOutputs]:
        """Score the consecutive blocks of one clip.

        Args:
            blocks: The windows, in frame order.
            with_maps: Also compute the outputs in `MAP_OUTPUT_NAMES`.
            ahead: Prefetch blocks and score them on all cores.

        Yields:
            Per block, the arrays `frame`, `seconds`, `score` and `fresh`. `fresh` is false where a
            frame reuses the outputs of the previous frame.
        """

        def run_block(
            timed_block: tuple[WindowBlock, float | None],
        ) -> tuple[SessionOutputs, SessionOutputs]:
            block, previous_seconds = timed_block
            frame_numbers, seconds, windows = block
            is_fresh = np.ones(len(frame_numbers), bool)
            outputs: SessionOutputs = {}
            if self.policy_session:
                plan = compute_sampling_plan(self.policy_session, windows)
                is_fresh = plan.score_interval <= compute_max_due_interval(
                    seconds, previous_seconds
                )
                windows = apply_sampling_levels(windows[is_fresh], plan.levels[is_fresh])
            if len(windows):
                outputs = _run_in_chunks(self.score_session, windows)
                map_outputs = _run_in_chunks(self.maps_session, windows) if with_maps else {}
                outputs |= {name: map_outputs[name] for name in MAP_OUTPUT_NAMES if with_maps}
            return {"frame": frame_numbers, "seconds": seconds, "fresh": is_fresh}, outputs

        previous_outputs: SessionOutputs = {}
        for frame_metadata, outputs in (map_parallel if ahead else map)(
            run_block, _attach_previous_seconds(blocks)
        ):
            if not frame_metadata["fresh"].all():
                rows = frame_metadata["fresh"].cumsum() - (not previous_outputs)
                parts = [part for part in (previous_outputs, outputs) if part]
                outputs = {
                    name: np.concatenate([part[name] for part in parts])[rows] for name in parts[0]
                }
            previous_outputs = {name: values[-1:] for name, values in outputs.items()}
            yield frame_metadata | outputs


def _attach_previous_seconds(
    blocks: Iterable[WindowBlock],
) -> Iterator[tuple[WindowBlock, float | None]]:
    previous_seconds = None
    for block in blocks:
        yield block, previous_seconds
        previous_seconds = float(block.seconds[-1])


def _run_in_chunks(session: OnnxSession, windows: np.ndarray) -> SessionOutputs:
    chunks = [
        session.run({"x": windows[start : start + _CHUNK_FRAMES]})
        for start in range(0, len(windows), _CHUNK_FRAMES)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
