"""Timing of the registered ops."""

from hotloop.measure.cli import main

__all__ = ["main"]
