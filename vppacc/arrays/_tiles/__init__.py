"""Cutting an array into tiles, which share the chunks that they have in common."""
