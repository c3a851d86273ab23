// The driver's API is of no use to a kernel, but sources rely on the headers that this brings.
#include <stdint.h>
#include <stdlib.h>
