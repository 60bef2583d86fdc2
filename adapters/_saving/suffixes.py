"""These names have moved to `file_kinds`."""

from adapters._saving.file_kinds import check_keras, check_save  # noqa: F401
