"""Devices as users see them, and the memory that they hand out."""
