"""Adapters that are made of adapters."""
