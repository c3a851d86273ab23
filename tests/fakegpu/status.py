"""CUDA's error codes. Those used here mean the same to the runtime and to the driver."""

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
INVALID_DEVICE = 101
INVALID_HANDLE = 400
NOT_READY = 600
ILLEGAL_ADDRESS = 700
ALREADY_REGISTERED = 712
NOT_PERMITTED = 800
UNKNOWN = 999


class CudaError(Exception):
    """Reaches the caller as the cause of CuPy's own error with the same status."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status
