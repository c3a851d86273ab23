// This follows a kernel's source. Code that uses x86-64's own intrinsics may rely on what their
// conversions give, so assembly.py leaves the conversions alone when it finds this function.
#ifdef _XMMINTRIN_H_INCLUDED
__attribute__((constructor)) static void simt_keep_conversions() { simt::keeps_conversions = true; }
#endif
