// A user's own profiler plugin, which prints a line for each collective.
#include <stdio.h>

enum { COLLECTIVES = 2 };

static int init(void** context, int* mask) {
  *context = mask;
  *mask = COLLECTIVES;
  return 0;
}

static int start(void* context, void** handle, const unsigned char* type) {
  *handle = context;
  if (*type == COLLECTIVES) dprintf(1, "their plugin saw a collective\n");
  return 0;
}

static int ignore(void) { return 0; }

static int decline(void) { return 3; }

// Under another name it is a network plugin too, which finds no devices of its kind.
void* ncclNetPlugin_v10[32] = {"theirs", decline};
void* ncclProfiler_v4[] = {"theirs", init, start, ignore, ignore, ignore};
