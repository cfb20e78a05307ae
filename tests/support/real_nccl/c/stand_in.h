// A CUDA runtime and an NVML for a machine with no GPU. Kernels do nothing, so no data moves.
//
// `host_cudaX` replaces libnccl's `cudaX`, and a function with no replacement just succeeds.
// Replacements leave out the trailing arguments that they ignore, which x86-64 allows.
#pragma once

#include <stdint.h>

enum { kSuccess = 0, kDevices = 8, kFirstBus = 0x10, kComputeCapability = 8 };

// Makes a device the current one of this thread, and of every thread that sets none.
void stand_in_use_device(int device);

// Says how many of each channel's kernels the profiler sees start and complete.
void stand_in_set_kernels(uint64_t started, uint64_t completed);

// Says what the GPU's timer shows for a kernel, and for every 64th from it.
void stand_in_time_kernel(uint64_t number, uint64_t started, uint64_t completed);

struct Graph;
struct Graph* stand_in_begin_capture(void);
void stand_in_end_capture(void);
int stand_in_count_host_nodes(struct Graph* graph);
void stand_in_replay(struct Graph* graph);
void stand_in_destroy_graph(struct Graph* graph);
