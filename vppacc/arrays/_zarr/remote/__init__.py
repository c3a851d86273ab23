"""Zarr stores behind a server.

Requests are coroutines on zarr's own event loop, to which the sessions of its stores are bound.
Whatever they share is touched only there, and so needs no lock.
"""
