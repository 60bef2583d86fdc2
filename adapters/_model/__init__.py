"""The front that users see."""
