"""Checkpoints: file formats, the layouts that their makers use in them, and conversion."""
