"""A user's own YOLOv5 code (--repo), which always runs in another process."""
