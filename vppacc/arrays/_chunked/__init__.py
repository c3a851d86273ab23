"""Decoding arrays in chunks, whatever their format, on the host or on the device."""
