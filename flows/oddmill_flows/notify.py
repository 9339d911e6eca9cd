"""Sends notifications through Prefect's notification blocks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from oddmill.errors import SettingsError, get_safe_message
from oddmill.project.context import Project

logger = logging.getLogger("oddmill")

WEBHOOK_URL_VARIABLE = "ODDMILL_WEBHOOK_URL"


def send_notification(project: Project, subject: str, body: str) -> bool:
    """Send to the webhook and to each block in `notify`, and return whether all succeeded.

    A failure is logged, and never fails the run.
    """
    targets = [WEBHOOK_URL_VARIABLE] if os.environ.get(WEBHOOK_URL_VARIABLE) else []
    project_name = project.root.name
    with suppress(SettingsError, FileNotFoundError):
        targets += project.settings.notify
        project_name = project.settings.name
    all_succeeded = True
    for target in targets:
        try:
            _load_notification_block(target).notify(
                body=body, subject=f"oddmill {project_name}: {subject}"
            )
        except Exception as error:
            # The error message may contain the webhook URL, which is a secret.
            logger.info(f"The notification to {target} could not be sent: {type(error).__name__}")
            all_succeeded = False
    return all_succeeded


@contextmanager
def notify_on_failure(project: Project, operation: str) -> Iterator[None]:
    """If the block raises, send a notification that `operation` failed, and re-raise."""
    try:
        yield
    except Exception as error:
        send_notification(project, f"{operation} failed", get_safe_message(error))
        raise


def _load_notification_block(target: str) -> Any:
    from prefect.blocks.core import Block
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    if target != WEBHOOK_URL_VARIABLE:
        return Block.load(target)
    # Chat services read `text`.
    message = {"subject": "{{subject}}", "body": "{{body}}", "text": "{{subject}}\n{{body}}"}
    return CustomWebhookNotificationBlock(
        name="oddmill", url=os.environ[WEBHOOK_URL_VARIABLE], json_data=message
    )
