// Finds the profiler plugin that NCCL would have taken in place of this one.
//
// The supervisor looks before the launch, but a job's script may bring its own plugin later.
#pragma once

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_VERSION = 12 };  // well past any that NCCL has

typedef struct {
  void* library;
  char path[PATH_MAX];
} OtherPlugin;

static void* profiler_in(void* library, int version) {
  char name[32];
  snprintf(name, sizeof name, "ncclProfiler_v%d", version);
  return dlsym(library, name);
}

static void open_if_profiler(OtherPlugin* other, int flags) {
  void* library = dlopen(other->path, RTLD_NOW | flags);
  for (int version = 1; library && version <= NEWEST_VERSION; version++) {
    if (profiler_in(library, version)) other->library = library;
  }
  if (library && !other->library) dlclose(library);
}

static void find_by_default_name(OtherPlugin* other) {
  const char* folders = getenv("LD_LIBRARY_PATH");
  while (folders && *folders && !other->library) {
    int length = (int)strcspn(folders, ":");
    snprintf(other->path, sizeof other->path, "%.*s/libnccl-profiler.so", length ? length : 1,
             length ? folders : ".");
    if (!strstr(other->path, "/nccl-plugin-")) open_if_profiler(other, 0);  // one of ours
    folders += length + (folders[length] == ':');
  }
}

static int note_network_plugin(struct dl_phdr_info* library, size_t size, void* argument) {
  OtherPlugin* other = argument;
  const char* chosen = getenv("NCCL_NET_PLUGIN");
  (void)size;
  bool is_chosen = chosen && *chosen && !strcmp(library->dlpi_name, chosen);
  if (!is_chosen && !strstr(library->dlpi_name, "/libnccl-net")) return 0;
  snprintf(other->path, sizeof other->path, "%s", library->dlpi_name);
  return 1;
}

// NCCL has loaded its network plugin by the time that it looks for a profiler.
static void find_in_network_plugin(OtherPlugin* other) {
  if (dl_iterate_phdr(note_network_plugin, other)) open_if_profiler(other, RTLD_NOLOAD);
}
