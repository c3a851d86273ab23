// NVRTC knows size_t, ptrdiff_t and NULL.
#pragma once

#ifndef offsetof
#define offsetof(Struct, member) ((size_t)__INTADDR__(&((Struct*)0)->member))
#endif
