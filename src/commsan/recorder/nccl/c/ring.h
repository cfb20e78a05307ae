// The plugin's memory-mapped ring, in the layout of recorder/format.py. The caller holds the lock.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { RING_SLOTS = 1 << 17, SEGMENT_SLOTS = 1 << 14, TEXT_BYTES = 26, FORMAT_VERSION = 1 };
enum { CHECKPOINT = 1, ISSUE = 2, DONE = 4, HANDED_OVER = 6, TEXT_START = 8, TEXT_MORE, TEXT_END };
enum { KERNEL_LAUNCHED = 15, KERNEL_RAN, MAY_BE_REPLAYED = 1, ON_DEFAULT_STREAM = 2 };

typedef struct {
  char magic[8];
  uint32_t version, slots;
  uint64_t unused[3];
  uint64_t busy;  // a bit for each communicator that has a kernel running
  uint64_t padding[2];
} Header;

typedef struct {
  union {
    struct __attribute__((packed)) {
      uint32_t kind, signature, stack;
      uint64_t value, time;
    } record;
    struct {
      uint8_t kind, length;
      char part[TEXT_BYTES];
    } text;
  };
  uint32_t stamp;
} Slot;

typedef struct {
  Header header;
  Slot slots[RING_SLOTS];
} RingFile;

typedef struct {
  RingFile* file;
  int descriptor;
  uint64_t next;
  Slot text;  // the part of an event that is not written yet
} Ring;

static uint64_t nanoseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

// Returns 0, or the number of the error.
static int ring_map(Ring* ring) {
  // A write to a sparse mapping on a full disk would be a SIGBUS.
  int error = posix_fallocate(ring->descriptor, 0, sizeof(RingFile));
  if (error) return error;
  // The kernel drops this lock when the process ends, which is how the supervisor learns of it.
  struct flock lock = {.l_type = F_WRLCK};
  if (fcntl(ring->descriptor, F_SETLK, &lock)) return errno;
  void* memory =
      mmap(NULL, sizeof(RingFile), PROT_READ | PROT_WRITE, MAP_SHARED, ring->descriptor, 0);
  if (memory == MAP_FAILED) return errno;
  ring->file = memory;
  ring->file->header = (Header){.version = FORMAT_VERSION, .slots = RING_SLOTS};
  memcpy(ring->file->header.magic, "commsanR", sizeof ring->file->header.magic);
  return 0;
}

static void ring_close(Ring* ring) {
  if (ring->file) munmap(ring->file, sizeof(RingFile));
  close(ring->descriptor);
}

// Returns 0, or the number of the error.
static int ring_open(Ring* ring, const char* spool, uint64_t made_ns, const char* suffix) {
  char path[PATH_MAX], unfinished[PATH_MAX + 8];
  snprintf(path, sizeof path, "%s/%020llu-%d%s", spool, (unsigned long long)made_ns, getpid(),
           suffix);
  snprintf(unfinished, sizeof unfinished, "%s.new", path);
  ring->descriptor = open(unfinished, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (ring->descriptor < 0) return errno;
  int error = ring_map(ring);
  if (!error && rename(unfinished, path)) error = errno;
  if (error) {
    ring_close(ring);
    unlink(unfinished);
  }
  return error;
}

// The stamp goes last, as it tells the reader that the slot is whole.
static uint64_t ring_write(Ring* ring, const Slot* content) {
  Slot* slot = &ring->file->slots[ring->next % RING_SLOTS];
  slot->record = content->record;
  __atomic_store_n(&slot->stamp, (uint32_t)(ring->next + 1), __ATOMIC_RELEASE);
  return ring->next++;
}

static uint64_t ring_put(Ring* ring, uint32_t kind, uint64_t value, uint32_t signature,
                         uint32_t stack) {
  Slot slot = {.record = {kind, signature, stack, value, nanoseconds(CLOCK_MONOTONIC)}};
  return ring_write(ring, &slot);
}

static void event_flush(Ring* ring) {
  ring_write(ring, &ring->text);
  ring->text = (Slot){.text.kind = TEXT_MORE};
}

static void event_append(Ring* ring, const char* json) {
  for (; *json; json++) {
    if (ring->text.text.length == TEXT_BYTES) event_flush(ring);
    ring->text.text.part[ring->text.text.length++] = *json;
  }
}

__attribute__((format(printf, 2, 3))) static void event_format(Ring* ring, const char* format,
                                                               ...) {
  char json[256];
  va_list values;
  va_start(values, format);
  vsnprintf(json, sizeof json, format, values);
  va_end(values);
  event_append(ring, json);
}

// Several times quicker than `event_format`, for an event that comes with every batch of calls.
static void event_number(Ring* ring, uint64_t number) {
  char digits[24] = {0};
  char* first = &digits[sizeof digits - 1];
  do {
    *--first = (char)('0' + number % 10);
  } while (number /= 10);
  event_append(ring, first);
}

// Adds a field whose value is UTF-8 text.
static void event_string(Ring* ring, const char* field, const char* text) {
  event_format(ring, ",\"%s\":\"", field);
  for (; *text; text++) {
    if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\') {
      event_format(ring, "\\u%04x", *text);
    } else {
      event_append(ring, (char[]){*text, 0});
    }
  }
  event_append(ring, "\"");
}

static void event_begin(Ring* ring, const char* name) {
  ring->text = (Slot){.text.kind = TEXT_START};
  event_append(ring, "{\"event\":\"");
  event_append(ring, name);
  event_append(ring, "\"");
}

static void event_end(Ring* ring) {
  event_append(ring, "}");
  if (ring->text.text.kind == TEXT_START) event_flush(ring);
  ring->text.text.kind = TEXT_END;
  event_flush(ring);
}

// Copies text of an unknown encoding, as ASCII.
static void copy_text(char* to, size_t room, const char* from) {
  snprintf(to, room, "%s", from ? from : "");
  for (; *to; to++) {
    if ((unsigned char)*to > '~') *to = '?';
  }
}
