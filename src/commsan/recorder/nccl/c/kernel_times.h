// When each operation's kernel started and ended, by the GPU's timer. The caller holds the lock.
//
// The times have a ring of their own, as torch's many kernels would push a job's few direct calls
// out of a shared one. NCCL tells of each channel apart, so a launch is kept until all have ended.
#pragma once

#include "journal.h"

enum { LAUNCHES_KEPT = 1 << 14, PLACES_TRIED = 256 };

typedef struct {
  uint64_t number;  // 0 in a free place
  Communicator* communicator;
  Call call;
  uint64_t seq, launched_ns;
  uint64_t began, ended;
  int running, unfinished;  // channels
  uint32_t flags;
} Launch;

static Launch launches[LAUNCHES_KEPT];
static uint64_t last_launch;

// Without room for it, the calls are still recorded.
static void open_kernel_journal(Journal* journal, const char* spool, uint64_t made_ns) {
  Journal* kernels = calloc(1, sizeof *kernels);
  if (!kernels || ring_open(&kernels->ring, spool, made_ns, ".kernels")) {
    free(kernels);
    return;
  }
  kernels->world = journal->world;
  kernels->clock_offset_ns = journal->clock_offset_ns;
  journal->kernels = kernels;
}

static void close_kernel_journal(Journal* journal) {
  if (journal->kernels) ring_close(&journal->kernels->ring);
  free(journal->kernels);
  journal->kernels = NULL;
}

static Launch* launch_numbered(uint64_t number) {
  Launch* launch = &launches[number % LAUNCHES_KEPT];
  return number && launch->number == number ? launch : NULL;
}

// Returns its number, or 0 if it cannot be kept. It may take the place of one that has not started,
// since some never do: a message to oneself has no kernel event.
static uint64_t note_launch(Communicator* communicator, const Call* call, int channels,
                            uint32_t flags) {
  uint64_t seq = count_call(&communicator->launches, call);
  for (int tried = 0; tried < PLACES_TRIED; tried++) {
    Launch* launch = &launches[++last_launch % LAUNCHES_KEPT];
    if (launch->running) continue;
    *launch = (Launch){.number = last_launch,
                       .communicator = communicator,
                       .call = *call,
                       .seq = seq,
                       .launched_ns = nanoseconds(CLOCK_MONOTONIC),
                       .began = UINT64_MAX,
                       .unfinished = channels,
                       .flags = flags | (communicator->has_graphs ? MAY_BE_REPLAYED : 0)};
    return last_launch;
  }
  return 0;
}

static void forget_launches(const Communicator* communicator) {
  for (Launch* each = launches; each < launches + LAUNCHES_KEPT; each++) {
    if (each->communicator == communicator) *each = (Launch){0};
  }
}

static void write_kernel(const Launch* launch) {
  Journal* journal = launch->communicator->journal->kernels;
  start_segment_if_due(journal);
  uint32_t signature = signature_id(journal, launch->communicator, &launch->call);
  uint32_t stack = stack_id(journal, launch->call.stack);
  uint64_t lag_us = (nanoseconds(CLOCK_MONOTONIC) - launch->launched_ns) / 1000;
  Slot first = {.record = {KERNEL_LAUNCHED, signature, stack, launch->seq, launch->launched_ns}};
  Slot second = {.record = {KERNEL_RAN, lag_us < UINT32_MAX ? (uint32_t)lag_us : UINT32_MAX,
                            launch->flags, launch->began, launch->ended}};
  ring_write(&journal->ring, &first);
  ring_write(&journal->ring, &second);
}

static void start_channel(Launch* launch, uint64_t time) {
  launch->running++;
  if (time < launch->began) launch->began = time;
}

// With CollNet, NCCL does not say how many channels there are.
static void stop_channel(Launch* launch, uint64_t time) {
  if (time > launch->ended) launch->ended = time;
  launch->running--;
  launch->unfinished--;
  if (launch->running > 0 || launch->unfinished > 0) return;
  if (launch->began && launch->began <= launch->ended) write_kernel(launch);
  *launch = (Launch){0};
}
