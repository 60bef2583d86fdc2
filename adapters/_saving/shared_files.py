"""These names have moved to `checkpoint_folder`."""

from adapters._saving.checkpoint_folder import Pages, Part, is_history  # noqa: F401
