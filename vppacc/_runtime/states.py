"""The states that an iteration goes through. Only `Pipeline` changes them."""

import enum


class State(enum.IntEnum):
    """In this order. An iteration skips those that it has no use for, and a doomed one the rest."""

    SENDING = enum.auto()
    """The send body is at work. Reads, uploads and jobs may have begun."""
    COMPUTING = enum.auto()
    """The send body has returned, and reads or jobs are still going."""
    DOWNLOADING = enum.auto()
    """The jobs have ended, and the outputs are on their way to the host and to files."""
    AWAITING_SYNC = enum.auto()
    SYNCING = enum.auto()
    """The sync callback is at work, or the copies and writes that it asked for are."""
    AWAITING_RECEIVE = enum.auto()
    RECEIVING = enum.auto()
    ENDED = enum.auto()
    """Its place and its memory are free."""


# Looking a member up on its class takes several times as long as reading a global.
SENDING, COMPUTING, DOWNLOADING, AWAITING_SYNC, SYNCING, AWAITING_RECEIVE, RECEIVING, ENDED = State
