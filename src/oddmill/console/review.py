"""The review page, on which a user annotates one prediction at a time."""

from typing import get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from oddmill.console.prediction_view import build_prediction_view
from oddmill.console.request_context import RequestContext, make_redirect
from oddmill.errors import OddmillError
from oddmill.labeling.annotations import (
    Annotation,
    AnnotationLabel,
    AnnotationStore,
    SelectionReason,
)
from oddmill.labeling.queue import SELECTION_CYCLE, ReviewItem
from oddmill.registry.sync import lock_and_sync
from oddmill_flows.reviews import commit_annotations, convert_annotation_to_label

_MAX_LISTED_ITEMS = 6
_ROUND_SIZE = len(SELECTION_CYCLE)


def render_review(context: RequestContext, error: OddmillError | None = None) -> Response:
    """Render the requested prediction, or else the next one in the review queue."""
    state = context.versions.ledger.get_state()
    store = AnnotationStore(context.project)
    queue_result = None
    if state.champion:
        queue_result = context.console.get_review_queue(context.versions, state)
    prediction_id = context.get_text("prediction")
    selection_reason = "top"
    previous_annotation = store.get_by_prediction_ids([prediction_id]).get(prediction_id)
    alarm_count = 0
    top_alarms: list[ReviewItem] = []
    if queue_result and (queue := queue_result.value):
        annotations = store.get_by_prediction_ids(queue.prediction_ids)
        alarm_count, top_alarms = queue.get_unreviewed_alarms(annotations, _MAX_LISTED_ITEMS)
        if not prediction_id and (
            item := queue.select_next_item(annotations, store.count_annotations())
        ):
            prediction_id = item.prediction_id
            selection_reason = item.selection_reason
            previous_annotation = annotations.get(prediction_id)
    # A randomly sampled row stays an unbiased label when it is annotated again.
    if previous_annotation and selection_reason != "random":
        selection_reason = previous_annotation.selection_reason
    refresh_seconds = 1 if queue_result and queue_result.is_stale else 5
    return context.render_page(
        "review",
        409 if error else 200,
        error=error,
        confirmation=context.get_confirmation(),
        queue_result=queue_result,
        prediction=build_prediction_view(context, prediction_id) if prediction_id else None,
        selection_reason=selection_reason,
        previous_annotation=previous_annotation,
        alarm_count=alarm_count,
        top_alarms=top_alarms,
        pending_annotations=store.list_pending(),
        latest_annotations=store.list_latest(_MAX_LISTED_ITEMS),
        round_size=_ROUND_SIZE,
        is_run_active=context.project.locks.is_held("run"),
        refresh_seconds=None if prediction_id else refresh_seconds,
    )


def handle_action(context: RequestContext) -> Response:
    """Add or undo an annotation. Pending ones are committed on request or when a round is full."""
    project = context.project
    store = AnnotationStore(project)
    prediction_id = context.get_text("prediction")
    action = context.get_choice("action", (*get_args(AnnotationLabel.__value__), "undo", "record"))
    if action == "undo":
        store.delete_pending(prediction_id)
        return make_redirect("/review")
    if action != "record":
        selection_reason = context.get_choice("why", get_args(SelectionReason.__value__))
        annotation = Annotation(prediction_id, action, selection_reason, context.console.actor)
        # Validate now, so that an error is reported to the user and not by the next run.
        try:
            if action == "skipped":
                build_prediction_view(context, prediction_id)
            else:
                convert_annotation_to_label(project, annotation)
        except OddmillError as error:
            return render_review(context, error)
        store.add_annotation(annotation)
    entry = None
    is_round_complete = action == "record" or len(store.list_pending()) >= _ROUND_SIZE
    # While a run holds the lock, annotations stay pending, and the next run commits them.
    if is_round_complete and not project.locks.is_held("run"):
        with lock_and_sync(project):
            entry = commit_annotations(project)
    return make_redirect("/review", done=entry and entry.seq)


def serve_media(context: RequestContext) -> Response:
    preview = build_prediction_view(context, context.get_text("id")).media
    if preview is None:
        raise HTTPException(404)
    return Response(preview.content, media_type=preview.content_type)
