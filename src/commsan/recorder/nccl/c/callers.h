// Tells which calls reach NCCL through a library whose calls the Python recorder has counted.
//
// Walking the native stack takes tens of microseconds, so the answer is kept for each call site.
#pragma once

#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <unwind.h>

enum { NATIVE_FRAMES = 16 };  // ours and NCCL's are at most ten of them

typedef struct {
  uintptr_t addresses[NATIVE_FRAMES];
  int count;
  bool is_loaded, is_calling;
} Search;

static bool is_recorded_library(const char* path) {
  return strstr(path, "/libtorch_cuda") || strstr(path, "/libtorch_hip") ||
         strstr(path, "/torchcomms/") || strstr(path, "/libtorchcomms");
}

static _Unwind_Reason_Code take_frame(struct _Unwind_Context* context, void* argument) {
  Search* search = argument;
  search->addresses[search->count++] = _Unwind_GetIP(context);
  return search->count < NATIVE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static int search_library(struct dl_phdr_info* library, size_t size, void* argument) {
  Search* search = argument;
  (void)size;
  if (!library->dlpi_name || !is_recorded_library(library->dlpi_name)) return 0;
  search->is_loaded = true;
  for (int i = 0; i < library->dlpi_phnum; i++) {
    const ElfW(Phdr)* part = &library->dlpi_phdr[i];
    for (int j = 0; j < search->count && part->p_type == PT_LOAD; j++) {
      uintptr_t offset = search->addresses[j] - library->dlpi_addr - part->p_vaddr;
      search->is_calling |= offset < part->p_memsz;
    }
  }
  return 0;
}

// It takes the loader's lock, so the caller must not hold ours.
static Search search_for_torch(void) {
  Search search = {0};
  _Unwind_Backtrace(take_frame, &search);
  dl_iterate_phdr(search_library, &search);
  return search;
}
