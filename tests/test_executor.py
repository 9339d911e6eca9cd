import pytest

from oddmill.errors import TrainingError
from oddmill.executor import LocalExecutor, partition_results


def divide(dividend, divisor):
    if divisor < 0:
        raise TrainingError(f"negative divisor {divisor}")
    return dividend / divisor


def test_map_passes_shared_input_and_preserves_order():
    assert list(LocalExecutor().map(divide, 6, [3, 1, 2])) == [2, 6, 3]


def test_training_error_fails_only_its_task():
    results = list(LocalExecutor().train_all(divide, 6, [("a", 3), ("b", -1), ("c", 2)]))
    assert [result.name for result in results] == ["a", "b", "c"]
    assert all(result.started <= result.ended for result in results)
    assert partition_results(results) == ({"a": 2, "c": 3}, {"b": "negative divisor -1"})


def test_other_errors_propagate():
    with pytest.raises(ZeroDivisionError):
        list(LocalExecutor().train_all(divide, 6, [("a", 0)]))


def test_training_runs_through_run_task_and_map_does_not():
    task_names = []

    class RecordingExecutor(LocalExecutor):
        def run_task(self, name, function):
            task_names.append(name)
            return function()

    list(RecordingExecutor().map(divide, 6, [1]))
    list(RecordingExecutor().train_all(divide, 6, [("a", 3), ("b", -1)]))
    assert task_names == ["a", "b"]
