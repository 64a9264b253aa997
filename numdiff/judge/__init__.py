"""Turning two snapshots and a policy into findings. Start reading at ``pipeline``. Nothing here prints."""
