// As on a GPU, a failed assertion ends the launch and not the process.
#undef assert
#define SIMT_QUOTE(text) #text
#define SIMT_PLACE(line) __FILE__ ":" SIMT_QUOTE(line)
#ifdef NDEBUG
#define assert(...) ((void)0)
#else
#define assert(...) \
  ((__VA_ARGS__) ? (void)0 : simt::fail(SIMT_PLACE(__LINE__) ": assertion failed: ", #__VA_ARGS__))
#endif
