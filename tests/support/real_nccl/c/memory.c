// Device memory is host memory, and is never freed.
#include <string.h>
#include <sys/mman.h>

#include "kernels.h"
#include "stand_in.h"

enum { kOutOfMemory = 2 };

int host_cudaMalloc(void** memory, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *memory == MAP_FAILED ? kOutOfMemory : kSuccess;
}

int host_cudaMallocAsync(void** memory, size_t size) { return host_cudaMalloc(memory, size); }

int host_cudaMallocFromPoolAsync(void** memory, size_t size) {
  return host_cudaMalloc(memory, size);
}

int host_cudaHostAlloc(void** memory, size_t size) {
  int status = host_cudaMalloc(memory, size);
  if (status == kSuccess) notice_pinned_memory(*memory, size);
  return status;
}

int host_cudaHostGetDevicePointer(void** on_device, void* on_host) {
  *on_device = on_host;
  return kSuccess;
}

int host_cudaMemcpy(void* to, const void* from, size_t size) {
  memmove(to, from, size);
  return kSuccess;
}

int host_cudaMemcpyAsync(void* to, const void* from, size_t size) {
  return host_cudaMemcpy(to, from, size);
}
