"""Treex."""
