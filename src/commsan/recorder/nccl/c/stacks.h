// The Python stacks from which NCCL has been called. The caller holds the lock.
//
// They are numbered from 1 and never forgotten, so an event's handle can carry a stack's number.
#pragma once

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpython.h"

enum { MOST_STACKS = 1 << 14, MOST_LINES = 1 << 15, FRAMES_TOLD_APART = 4 };

typedef struct {
  char *file, *function;
  int number;
} Line;

typedef struct {
  uint16_t* lines;  // innermost first
  int depth;
  bool is_in_c10d;  // under one of torch.distributed's functions
} Stack;

// Finds numbers by their hashes. It has twice the room that it may use, so a search always ends.
typedef struct {
  uint64_t hash;
  uint32_t number;
} Entry;

static Line lines[MOST_LINES];
static Stack stacks[MOST_STACKS];
static Entry line_entries[2 * MOST_LINES], stack_entries[2 * MOST_STACKS];
static uint32_t line_count = 1, stack_count = 1;

static uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29U);
}

static uint64_t mix_text(uint64_t hash, const char* text) {
  while (*text) hash = mix(hash, (unsigned char)*text++);
  return hash;
}

static Entry* entry_for(Entry* entries, size_t room, uint64_t hash) {
  size_t index = hash % room;
  while (entries[index].number && entries[index].hash != hash) index = (index + 1) % room;
  return &entries[index];
}

static uint64_t hash_of_stack(const char* frame) {
  uint64_t hash = 1;
  for (int depth = 0; frame && depth < FRAMES_READ; frame = caller_of(frame), depth++) {
    const char* code = depth < FRAMES_TOLD_APART ? code_of(python.layout, frame) : NULL;
    if (code) {
      // Nothing here keeps a code object alive, so another may have taken its address.
      hash = mix(hash, (uintptr_t)word_at(code, python.file_at));
      hash = mix(hash, (uintptr_t)word_at(code, python.name_at));
    }
    uintptr_t executable = (uintptr_t)executable_of(python.layout, frame);
    hash = mix(hash, (executable << 16U) + instruction_of(python.layout, frame));
  }
  return hash;
}

static uint32_t line_number(const char* file, const char* function, int number) {
  uint64_t hash = mix_text(mix_text(mix(1, number), file), function);
  Entry* entry = entry_for(line_entries, 2 * (size_t)MOST_LINES, hash);
  if (entry->number || line_count == MOST_LINES) return entry->number;
  Line line = {strdup(file), strdup(function), number};
  if (!line.file || !line.function) {
    free(line.file);
    free(line.function);
    return 0;
  }
  lines[line_count] = line;
  *entry = (Entry){hash, line_count++};
  return entry->number;
}

// Returns 0 for a frame that is not the job's.
static uint32_t line_of(const char* frame) {
  static char file[PATH_MAX], function[256];  // a job's threads may have small stacks
  const char* code = code_of(python.layout, frame);
  ssize_t offset = code ? offset_in(python.layout, frame, code) : -1;
  if (offset < 0) return 0;
  copy_as_utf8(file, sizeof file, word_at(code, python.file_at));
  copy_as_utf8(function, sizeof function, word_at(code, python.name_at));
  if (!strcmp(file, "<shim>") || strstr(file, "/commsan/recorder/")) return 0;
  int number = python.line_at(code, (int)offset);
  return line_number(file, function, number < 0 ? 0 : number);
}

// Returns the number of the calling thread's stack, or 0 where that is not known.
static uint32_t own_stack(void) {
  const char* frame = own_frame();
  if (!frame) return 0;
  uint64_t hash = hash_of_stack(frame);
  Entry* entry = entry_for(stack_entries, 2 * (size_t)MOST_STACKS, hash);
  if (entry->number || stack_count == MOST_STACKS) return entry->number;
  Stack stack = {.lines = malloc(FRAMES_READ * sizeof *stack.lines)};
  if (!stack.lines) return 0;
  for (int depth = 0; frame && depth < FRAMES_READ; frame = caller_of(frame), depth++) {
    uint32_t line = line_of(frame);
    if (!line) continue;
    stack.lines[stack.depth++] = (uint16_t)line;
    stack.is_in_c10d |= strstr(lines[line].file, "/torch/distributed/distributed_c10d.py") != NULL;
  }
  stacks[stack_count] = stack;
  *entry = (Entry){hash, stack_count++};
  return entry->number;
}
