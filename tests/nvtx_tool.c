// A profiler in miniature: NVTX loads it as it would Nsight's, and it prints each range's ends.

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CALLBACKS_TABLE = 1, DOMAIN_MODULE = 5 };
enum { PUSH = 4, POP = 5, REGISTER_STRING = 10, CREATE_DOMAIN = 12 };

struct Callbacks {
  size_t size;
  int (*slots_of)(int module, void**** slots, unsigned* count);
};

struct Attributes {
  char header[24];
  int64_t payload;
  int32_t message_type;
  const char* message;
};

// The handle of a domain or of a string is a copy of its text.
static void* create_domain(const char* name) { return strdup(name); }
static void* register_string(const char* domain, const char* text) { return strdup(text); }

static int push(const char* domain, const struct Attributes* range) {
  dprintf(1, "%ld %s push %s %ld\n", syscall(SYS_gettid), domain, range->message, range->payload);
  return 0;
}

static int pop(const char* domain) {
  dprintf(1, "%ld %s pop\n", syscall(SYS_gettid), domain);
  return 0;
}

int InitializeInjectionNvtx2(const struct Callbacks* (*table)(uint32_t)) {
  void*** slots;
  unsigned count;
  if (!table(CALLBACKS_TABLE)->slots_of(DOMAIN_MODULE, &slots, &count)) return 0;
  *slots[PUSH] = push;
  *slots[POP] = pop;
  *slots[REGISTER_STRING] = register_string;
  *slots[CREATE_DOMAIN] = create_domain;
  return 1;
}
