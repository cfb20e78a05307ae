// Tests addresses that may be bad. The kernel refuses to copy from one, where a read would crash.
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <unistd.h>

typedef struct {
  int ends[2];
} Pipe;

static bool open_pipe(Pipe* pipe) { return !pipe2(pipe->ends, O_CLOEXEC | O_NONBLOCK); }

static void close_pipe(const Pipe* pipe) {
  close(pipe->ends[0]);
  close(pipe->ends[1]);
}

static bool is_readable(const Pipe* pipe, const void* address, size_t bytes) {
  char copy[128];
  return write(pipe->ends[1], address, bytes) == (ssize_t)bytes &&
         read(pipe->ends[0], copy, sizeof copy) > 0;
}

// NCCL keeps the address of a communicator's name, and hands it on to a split long after the job
// may have freed it. `to` is all zeros, and stays so unless printable ASCII is there.
static void copy_name(char* to, size_t room, const char* from) {
  Pipe pipe;
  if (!from || !open_pipe(&pipe)) return;
  for (size_t i = 0; i < room - 1; i++) {
    bool is_there = is_readable(&pipe, from + i, 1);
    if (is_there && !from[i]) break;
    if (!is_there || from[i] < ' ' || from[i] > '~') {
      to[0] = 0;
      break;
    }
    to[i] = from[i];
  }
  close_pipe(&pipe);
}
