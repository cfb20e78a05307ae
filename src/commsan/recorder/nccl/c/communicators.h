// The process's journals, and which communicator goes into which. The caller holds the lock.
#pragma once

#include "journal.h"
#include "kernel_times.h"

enum { MOST_JOURNALS = 64, IDS_KEPT = 256, BUSY_BITS = 64 };

static struct {
  const char* spool;
  Journal* journals;  // the newest first
  Journal* own;       // the process's, which stays open
  int journal_count;
  bool is_several_ranks, has_python_recorder, wants_device_events;
  // With NCCL_COMM_ID set, all communicators have the same id, as have all shrinks of one.
  struct {
    uint64_t id;
    unsigned times;
  } ids[IDS_KEPT];
  unsigned id_count;
} process;

// Leaves the supervisor a file whose name or text says why there is no ring.
static void leave_note(const char* spool, const char* ending, const char* text) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%d%s", spool, getpid(), ending);
  int note = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (note < 0) return;
  dprintf(note, "%s", text);
  close(note);
}

static void note_unrecorded(const char* why) {
  char text[160];
  snprintf(text, sizeof text, "its direct calls to NCCL have no recording: %s", why);
  leave_note(process.spool, "-nccl.broken", text);
}

static Journal* open_journal(World world, bool is_extra) {
  if (process.journal_count == MOST_JOURNALS) {
    note_unrecorded("it has too many communicators on several devices");
    return NULL;
  }
  Journal* journal = calloc(1, sizeof *journal);
  uint64_t now = nanoseconds(CLOCK_MONOTONIC);
  int error = journal ? ring_open(&journal->ring, process.spool, now, ".nccl") : ENOMEM;
  if (error) {
    note_unrecorded(strerror(error));
    free(journal);
    return NULL;
  }
  journal->world = world;
  journal->is_extra = is_extra;
  journal->clock_offset_ns = (int64_t)(nanoseconds(CLOCK_REALTIME) - nanoseconds(CLOCK_MONOTONIC));
  if (process.wants_device_events) open_kernel_journal(journal, process.spool, now);
  journal->next = process.journals;
  process.journals = journal;
  process.journal_count++;
  start_segment(journal);
  return journal;
}

static void write_exit(Journal* journal, int status) {
  event_begin(&journal->ring, "exiting");
  event_format(&journal->ring, ",\"code\":%d,\"stack\":0,\"error\":null", status);
  event_end(&journal->ring);
  event_begin(&journal->ring, "exited");
  event_end(&journal->ring);
}

static void close_journal(Journal* journal) {
  Journal** link = &process.journals;
  while (*link != journal) link = &(*link)->next;
  *link = journal->next;
  process.journal_count--;
  write_exit(journal, 0);
  close_kernel_journal(journal);
  ring_close(&journal->ring);
  free(journal);
}

// Returns another member of the same communicator that lives in this process. No member can be
// called before all are made, so one that has been only shares the id.
static const Communicator* sibling_of(const Communicator* communicator) {
  for (Journal* journal = process.journals; journal; journal = journal->next) {
    for (Communicator* each = journal->communicators; each; each = each->next) {
      bool is_alike = each->id == communicator->id && each->size == communicator->size;
      bool is_new = !each->has_direct_calls && !each->torch_ns;
      if (is_alike && is_new && each->rank != communicator->rank) return each;
    }
  }
  return NULL;
}

// The key is the same on every member, if the same processes made each communicator with its id.
static void choose_key(Communicator* communicator) {
  unsigned index = 0;
  while (index < IDS_KEPT && process.ids[index].id != communicator->id) index++;
  if (index == IDS_KEPT) {
    index = process.id_count++ % IDS_KEPT;
    process.ids[index].id = communicator->id;
    process.ids[index].times = 0;
  }
  unsigned earlier = process.ids[index].times++;
  snprintf(communicator->key, sizeof communicator->key,
           earlier ? "libnccl/%llx/%u" : "libnccl/%llx", (unsigned long long)communicator->id,
           earlier);
}

// In a process that drives several devices, nothing says which members of two communicators are
// the same device. So each communicator is then a world of its own.
static Journal* journal_for(Communicator* communicator) {
  const Communicator* sibling = sibling_of(communicator);
  if (sibling) {
    memcpy(communicator->key, sibling->key, sizeof communicator->key);
    process.is_several_ranks = true;
  } else {
    choose_key(communicator);
  }
  World world = world_of_communicator(communicator->key, communicator->rank, communicator->size);
  if (process.is_several_ranks) return open_journal(world, true);
  bool is_first = false;
  if (!process.own) {
    find_launchers_world(&world, communicator->size, process.spool);
    process.own = open_journal(world, false);
    is_first = process.own != NULL;
  }
  if (process.own && !process.has_python_recorder) {
    process.has_python_recorder = has_python_ring(process.spool, getpid());
    if (is_first && !process.has_python_recorder) start_python_recorder(&process.own->world);
  }
  return process.own;
}

// Returns NULL if it cannot be recorded.
static Communicator* open_communicator(uint64_t id, const char* name, int size, int rank) {
  Communicator* communicator = calloc(1, sizeof *communicator);
  uint64_t* counts = calloc((process.wants_device_events ? 4 : 2) * (size_t)size, sizeof *counts);
  if (communicator && counts) {
    communicator->id = id;
    communicator->rank = rank;
    communicator->size = size;
    communicator->journal = journal_for(communicator);
  }
  if (!communicator || !communicator->journal) {
    free(communicator);
    free(counts);
    return NULL;
  }
  Journal* journal = communicator->journal;
  start_segment_if_due(journal);
  // A split that was given no name has its parent's address, whatever is there by now.
  bool is_inherited = false;
  for (Communicator* each = journal->communicators; each; each = each->next) {
    is_inherited |= each->name_address == name;
  }
  communicator->name_address = name;
  if (!is_inherited) copy_name(communicator->name, sizeof communicator->name, name);
  communicator->made_ns = nanoseconds(CLOCK_MONOTONIC);
  communicator->counts_torchs = !process.has_python_recorder;
  communicator->calls = (Counts){0, counts, counts + size};
  if (journal->kernels) {
    communicator->launches = (Counts){0, counts + 2 * (size_t)size, counts + 3 * (size_t)size};
  }
  communicator->busy_bit = ~journal->bits_taken ? __builtin_ctzll(~journal->bits_taken) : NO_BIT;
  if (communicator->busy_bit != NO_BIT) journal->bits_taken |= 1ULL << communicator->busy_bit;
  communicator->next = journal->communicators;
  journal->communicators = communicator;
  write_communicator(communicator);
  return communicator;
}

static void show_if_busy(const Communicator* communicator) {
  if (communicator->busy_bit == NO_BIT) return;
  uint64_t *busy = &communicator->journal->ring.file->header.busy,
           bit = 1ULL << communicator->busy_bit;
  __atomic_store_n(busy, communicator->kernels_running ? *busy | bit : *busy & ~bit,
                   __ATOMIC_RELAXED);
}

// An event may end after its journal or its communicator, so these compare addresses only.
static bool is_open_journal(const Journal* journal) {
  const Journal* each = process.journals;
  while (each && each != journal) each = each->next;
  return each != NULL;
}

static bool is_open_communicator(const Communicator* communicator) {
  for (Journal* journal = process.journals; journal; journal = journal->next) {
    for (Communicator* each = journal->communicators; each; each = each->next) {
      if (each == communicator) return true;
    }
  }
  return false;
}

static void close_communicator(Communicator* communicator) {
  Journal* journal = communicator->journal;
  Communicator** link = &journal->communicators;
  while (*link != communicator) link = &(*link)->next;
  *link = communicator->next;
  if (journal->kernels) forget_launches(communicator);
  communicator->kernels_running = 0;
  show_if_busy(communicator);
  if (communicator->busy_bit != NO_BIT) journal->bits_taken &= ~(1ULL << communicator->busy_bit);
  write_group_event(communicator, "closed");
  if (journal->is_extra) close_journal(journal);
  free(communicator->calls.sent);
  free(communicator);
}

// A child must not write to its parent's rings. It gets its own if it makes a communicator.
static void forget_parents_journals(void) {
  for (Journal* journal = process.journals; journal; journal = journal->next) {
    for (Communicator* each = journal->communicators; each; each = each->next) each->journal = NULL;
    close_kernel_journal(journal);
    ring_close(&journal->ring);
  }
  process = (__typeof__(process)){.spool = process.spool,
                                  .wants_device_events = process.wants_device_events};
}
