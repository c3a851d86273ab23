"""Stream more data through a GPU than fits in it, with no stream or event code."""
