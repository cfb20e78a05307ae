// The same devices as NVML shows them. A device's handle is its index plus one.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

struct PciInfo {
  char short_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char id[32];
};

int nvmlInit_v2(void) { return kSuccess; }

const char* nvmlErrorString(void) { return "not supported by the stand-in"; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = kDevices;
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* handle) {
  *handle = index + 1;
  return kSuccess;
}

int nvmlDeviceGetHandleByPciBusId(const char* id, uintptr_t* handle) {
  return nvmlDeviceGetHandleByIndex(strtol(strchr(id, ':') + 1, NULL, 16) - kFirstBus, handle);
}

int nvmlDeviceGetIndex(uintptr_t handle, unsigned* index) {
  *index = handle - 1;
  return kSuccess;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t handle, int* major, int* minor) {
  *major = kComputeCapability;
  *minor = 0;
  return kSuccess;
}

int nvmlDeviceGetP2PStatus(uintptr_t first, uintptr_t second, int capability, int* status) {
  enum { kNotSupported = 5 };
  *status = kNotSupported;
  return kSuccess;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t handle, struct PciInfo* info) {
  unsigned char bus = kFirstBus + handle - 1;
  *info = (struct PciInfo){.bus = bus};
  snprintf(info->short_id, sizeof info->short_id, "0000:%02x:00.0", bus);
  snprintf(info->id, sizeof info->id, "00000000:%02x:00.0", bus);
  return kSuccess;
}

int nvmlDeviceGetPciInfo(uintptr_t handle, struct PciInfo* info) {
  return nvmlDeviceGetPciInfo_v3(handle, info);
}
