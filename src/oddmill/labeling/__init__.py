"""Labels from reviewers and label files, and the queue of predictions to review."""
