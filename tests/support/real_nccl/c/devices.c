// Eight devices that cannot reach each other's memory, as the runtime and the driver show them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "stand_in.h"

enum { kCudaVersion = 13000, kMultiprocessors = 108, kSharedMemory = 166912, kNotSupported = 801 };

// The start of CUDA 12's cudaDeviceProp.
struct Properties {
  char name[256];
  char uuid[16];
  char before_memory[16];
  size_t memory;
  char before_major[64];
  int major;
  char before_multiprocessors[24];
  int multiprocessors;
  char rest[320];
};

static int process_device;
static __thread int thread_device = -1;

void stand_in_use_device(int device) { process_device = thread_device = device; }

int host_cudaSetDevice(int device) {
  thread_device = device;
  return kSuccess;
}

int host_cudaGetDevice(int* device) {
  *device = thread_device < 0 ? process_device : thread_device;
  return kSuccess;
}

int host_cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return kSuccess;
}

int host_cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return kSuccess;
}

int host_cudaRuntimeGetVersion(int* version) { return host_cudaDriverGetVersion(version); }

const char* host_cudaGetErrorString(void) { return "not supported by the stand-in"; }

int host_cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", kFirstBus + device);
  return kSuccess;
}

int host_cudaDeviceGetByPCIBusId(int* device, const char* id) {
  *device = strtol(strchr(id, ':') + 1, NULL, 16) - kFirstBus;
  return kSuccess;
}

static int answer_zero(int* answer) {
  *answer = 0;
  return kSuccess;
}

int host_cudaDeviceCanAccessPeer(int* can) { return answer_zero(can); }

int host_cudaDeviceGetAttribute(int* value, int attribute) {
  enum { kMultiProcessorCount = 16, kComputeCapabilityMajor = 75, kMaxSharedMemoryOptin = 97 };
  *value = attribute == kMultiProcessorCount      ? kMultiprocessors
           : attribute == kComputeCapabilityMajor ? kComputeCapability
           : attribute == kMaxSharedMemoryOptin   ? kSharedMemory
                                                  : 0;
  return kSuccess;
}

static int get_uuid(char* uuid, int device) {
  memset(uuid, device + 1, 16);
  return kSuccess;
}

int host_cudaGetDeviceProperties(struct Properties* properties, int device) {
  *properties = (struct Properties){.name = "stand-in",
                                    .memory = 1ull << 35,
                                    .major = kComputeCapability,
                                    .multiprocessors = kMultiprocessors};
  return get_uuid(properties->uuid, device);
}

static int get_device(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

static int get_context(uintptr_t* context) {
  int device;
  host_cudaGetDevice(&device);
  *context = device + 1;
  return kSuccess;
}

static int describe_error(int error, const char** text) {
  *text = host_cudaGetErrorString();
  return kSuccess;
}

static int do_nothing(void) { return kSuccess; }

static int refuse(void) { return kNotSupported; }

// The driver's functions, by how their names start. The first that fits is taken.
static const struct {
  const char* prefix;
  void* function;
} kDriver[] = {
    {"cuGetError", describe_error},
    {"cuLaunchKernel", launch_kernel},
    {"cuDeviceGetUuid", get_uuid},
    {"cuDeviceGetAttribute", answer_zero},
    {"cuDeviceGet", get_device},
    {"cuCtxGetCurrent", get_context},
    {"cuCtxGetDevice", host_cudaGetDevice},
    {"cuCtx", do_nothing},
    {"", refuse},
};

int host_cudaGetDriverEntryPoint(const char* name, void** function, uint64_t flags, int* status) {
  size_t i = 0;
  while (strncmp(name, kDriver[i].prefix, strlen(kDriver[i].prefix))) i++;
  *function = kDriver[i].function;
  return status ? answer_zero(status) : kSuccess;
}

int host_cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                          uint64_t flags, int* status) {
  return host_cudaGetDriverEntryPoint(name, function, flags, status);
}
