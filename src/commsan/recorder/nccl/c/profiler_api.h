// What NCCL passes to a profiler plugin, declared here so that no NCCL or CUDA header is needed.
//
// Version 4 came with NCCL 2.27 and version 5 with 2.28. Later releases still accept both.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The types of event, which are also the bits of the mask that asks for them.
enum {
  EVENT_LAUNCH = 1 << 0,  // surrounds the next two, for the calls that share one kernel
  EVENT_COLLECTIVE_LAUNCHED = 1 << 1,
  EVENT_MESSAGE_LAUNCHED = 1 << 2,
  EVENT_KERNEL = 1 << 6,  // from its start on one channel of the device to its end there
  // These come from version 5 on, always on the caller's thread.
  EVENT_GROUP = 1 << 8,  // from a group's first call, or a lone call, until NCCL returns
  EVENT_COLLECTIVE_CALLED = 1 << 9,
  EVENT_MESSAGE_CALLED = 1 << 10,
};

typedef struct {
  uint64_t type;  // in version 4, only the first byte
  void* parent;   // the handle that we gave to the event from which this one follows
  int rank;
  union {
    struct {
      const char* function;
      size_t count;
      const char* dtype;
      int root;
      void* stream;
      bool is_captured;
    } collective_called;
    struct {
      const char* function;
      size_t count;
      const char* dtype;
      void* stream;
      bool is_captured;
    } message_called;
    struct {
      uint64_t number;  // among the communicator's calls of this function
      const char* function;
      const void* input;
      void* output;
      size_t count;
      int root;
      const char* dtype;
      uint8_t channels;
      uint8_t warps;
      const char* algorithm;
    } collective_launched;
    struct {
      const char* function;
      void* buffer;
      const char* dtype;
      size_t count;
      int peer;
      uint8_t channels;
    } message_launched;
    struct {
      uint8_t channel;
      uint64_t began;  // nanoseconds, by the GPU's own timer
    } kernel;
  };
} Event;

enum { LAST_DEFAULT_STREAM = 2 };  // after NULL and cudaStreamLegacy comes cudaStreamPerThread
enum { KERNEL_ENDED = 22 };        // a change of state, whose details are the GPU's time

typedef struct {
  const char* name;
  int (*init)(void** context, int* mask, const char* name, uint64_t id, int nodes, int size,
              int rank, void* logger);
  int (*start)(void* context, void** handle, const Event* event);
  int (*stop)(void* handle);
  int (*change)(void* handle, int state, void* details);
  int (*finalize)(void* context);
} ProfilerV4;

typedef struct {
  const char* name;
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int nodes, int size,
              int rank, void* logger);
  int (*start)(void* context, void** handle, const Event* event);
  int (*stop)(void* handle);
  int (*change)(void* handle, int state, void* details);
  int (*finalize)(void* context);
} ProfilerV5;

// Versions 1 to 3, which do not say who is in a communicator.
typedef struct {
  const char* name;
  int (*init)(void** context, int* mask);
  int (*start)(void* context, void** handle, const void* event);
  int (*stop)(void* handle);
  int (*change)(void* handle, int state, void* details);
  int (*finalize)(void* context);
} OldProfiler;
