// One rank's communicators and calls, encoded as recorder/writer/journal.py encodes torch's.
//
// Each segment of the ring can be read alone, so it defines all that its records refer to. Ranks
// and peers count within a communicator. The caller holds the lock.
#pragma once

#include "identity.h"
#include "ring.h"
#include "stacks.h"

enum { FIRST_STACK_ID = MOST_LINES, FIRST_SIGNATURE_ID = FIRST_STACK_ID + MOST_STACKS };
enum { SIGNATURES_KEPT = 1024, UNKNOWN_PEER = -1, NO_BIT = -1 };

typedef enum {
  ALL_REDUCE,
  ALL_GATHER,
  REDUCE_SCATTER,
  BROADCAST,
  SEND,
  RECV,
  REDUCE,
  ALL_TO_ALL,
  GATHER,
  SCATTER,
  KINDS
} Kind;

// NCCL's names and ours.
static const char* const kKinds[KINDS][2] = {{"AllReduce", "all_reduce"},
                                             {"AllGather", "all_gather"},
                                             {"ReduceScatter", "reduce_scatter"},
                                             {"Broadcast", "broadcast"},
                                             {"Send", "send"},
                                             {"Recv", "recv"},
                                             {"Reduce", "reduce"},
                                             {"AlltoAll", "all_to_all"},
                                             {"Gather", "gather"},
                                             {"Scatter", "scatter"}};

typedef struct {
  const char *nccl, *name;
  size_t bytes;
} Dtype;

// NCCL has no name for uint8, so the last one stands for any that is not listed.
static const Dtype kDtypes[] = {{"ncclFloat32", "float32", 4},
                                {"ncclBfloat16", "bfloat16", 2},
                                {"ncclFloat16", "float16", 2},
                                {"ncclInt8", "int8", 1},
                                {"ncclInt32", "int32", 4},
                                {"ncclInt64", "int64", 8},
                                {"ncclFloat64", "float64", 8},
                                {"ncclUint32", "uint32", 4},
                                {"ncclUint64", "uint64", 8},
                                {"ncclFloat8e4m3", "float8_e4m3fn", 1},
                                {"ncclFloat8e5m2", "float8_e5m2", 1},
                                {"ncclUint8", "uint8", 1}};
enum { DTYPES = sizeof kDtypes / sizeof *kDtypes };

typedef struct {
  Kind kind;
  int dtype, peer;
  size_t count;
  uint32_t stack;
} Call;

typedef struct {
  uint64_t collectives, *sent, *received;  // the last two by peer
} Counts;

typedef struct Communicator {
  struct Communicator* next;
  struct Journal* journal;
  uint64_t id, made_ns;
  uint64_t torch_ns;  // of the first call that came through torch
  char key[40], name[64];
  const char* name_address;
  int rank, size;
  int busy_bit, kernels_running;
  Counts calls, launches;   // the second has torch's too
  uint64_t numbers[KINDS];  // NCCL's own count of each function, plus one
  // The record that stands for messages whose peers NCCL has yet to tell, plus one.
  uint64_t unlaunched;
  uint16_t batch;      // the last group of calls that had such a message
  bool hides_graphs;   // NCCL does not say which calls are captured, nor tell of their replays
  bool counts_torchs;  // the process had no Python recorder when this was made
  bool has_direct_calls, has_graphs, is_uncounted, has_unseen_replays, is_all_torchs;
  // For each stack, a bit for whether its calls have been traced, and one for if they are torch's.
  uint8_t traced[MOST_STACKS / 8], torchs[MOST_STACKS / 8];
} Communicator;

typedef struct Journal {
  struct Journal* next;
  struct Journal* kernels;  // the one with the times of its kernels, if they are recorded
  Ring ring;
  World world;
  Communicator* communicators;
  bool is_extra;  // the process is several ranks, and this one has a single communicator
  bool lacks_lines;
  uint64_t bits_taken, segment_end;
  int64_t clock_offset_ns;
  uint32_t next_signature;
  struct {
    Entry signatures[SIGNATURES_KEPT];
    uint8_t lines[MOST_LINES / 8], stacks[MOST_STACKS / 8];
  } defined;  // in this segment
} Journal;

static bool has_bit(const uint8_t* bits, uint32_t index) {
  return bits[index / 8] >> index % 8 & 1;
}
static void set_bit(uint8_t* bits, uint32_t index) { bits[index / 8] |= 1U << index % 8; }

static bool is_message(Kind kind) { return kind == SEND || kind == RECV; }

// Returns KINDS for a function that is not known.
static Kind kind_of(const char* function) {
  Kind kind = 0;
  while (kind < KINDS && (!function || strcmp(function, kKinds[kind][0]) != 0)) kind++;
  return kind;
}

static int dtype_of(const char* name) {
  int dtype = 0;
  while (dtype < DTYPES - 1 && (!name || strcmp(name, kDtypes[dtype].nccl) != 0)) dtype++;
  return dtype;
}

static void write_group_event(const Communicator* communicator, const char* name) {
  event_begin(&communicator->journal->ring, name);
  event_string(&communicator->journal->ring, "group", communicator->key);
  event_end(&communicator->journal->ring);
}

static void write_communicator(const Communicator* communicator) {
  Ring* ring = &communicator->journal->ring;
  event_begin(ring, "communicator");
  event_string(ring, "key", communicator->key);
  event_string(ring, "name", communicator->name);
  event_format(ring, ",\"rank\":%d,\"size\":%d,\"busy_bit\":%d,\"made_ns\":%llu,\"torch_ns\":%llu",
               communicator->rank, communicator->size, communicator->busy_bit,
               (unsigned long long)communicator->made_ns,
               (unsigned long long)communicator->torch_ns);
  if (communicator->hides_graphs) event_append(ring, ",\"hides_graphs\":true");
  if (communicator->journal->kernels) event_append(ring, ",\"is_timed\":true");
  if (communicator->counts_torchs) event_append(ring, ",\"counts_torchs\":true");
  event_end(ring);
  if (communicator->is_uncounted) write_group_event(communicator, "uncounted");
  if (communicator->has_unseen_replays) {
    event_begin(ring, "unseen");
    event_string(ring, "traffic", "CUDA graph replays");
    event_end(ring);
  }
}

static void write_lack_of_lines(Journal* journal) {
  event_begin(&journal->ring, "gap");
  event_string(&journal->ring, "summary", "called NCCL from Python lines that could not be read");
  event_string(&journal->ring, "remedy", "");
  event_end(&journal->ring);
}

static void write_identity(Journal* journal) {
  Ring* ring = &journal->ring;
  char raw[256] = {0}, host[256];
  gethostname(raw, sizeof raw - 1);
  copy_text(host, sizeof host, raw);
  event_begin(ring, "process");
  event_string(ring, "host", host);
  event_format(ring, ",\"pid\":%d,\"clock_offset_ns\":%lld,\"restart\":%d,\"max_restarts\":%d",
               getpid(), (long long)journal->clock_offset_ns,
               number_in("TORCHELASTIC_RESTART_COUNT", 0),
               number_in("TORCHELASTIC_MAX_RESTARTS", 0));
  event_end(ring);
  event_begin(ring, "world");
  event_string(ring, "address", journal->world.address);
  event_format(ring, ",\"rank\":%d,\"size\":%d,\"is_extra\":%s", journal->world.rank,
               journal->world.size, journal->is_extra ? "true" : "false");
  event_end(ring);
}

static void write_counts(Journal* journal) {
  Ring* ring = &journal->ring;
  const char* comma = "";
  event_begin(ring, "counts");
  event_append(ring, ",\"lanes\":[");
  for (Communicator* each = journal->communicators; each; each = each->next) {
    const char* directions[] = {"", "send", "recv"};
    const uint64_t* counts[] = {&each->calls.collectives, each->calls.sent, each->calls.received};
    for (int i = 0; i < 3 && each->has_direct_calls; i++) {
      for (int peer = 0; peer < (i ? each->size : 1); peer++) {
        if (!counts[i][peer]) continue;
        event_format(ring, "%s[\"%s\",\"%s\",%d,0,%llu]", comma, each->key, directions[i], peer,
                     (unsigned long long)counts[i][peer]);
        comma = ",";
      }
    }
  }
  event_append(ring, "]");
  event_end(ring);
}

static void start_segment(Journal* journal) {
  memset(&journal->defined, 0, sizeof journal->defined);
  ring_put(&journal->ring, CHECKPOINT, 0, 0, 0);
  write_identity(journal);
  for (Communicator* each = journal->communicators; each; each = each->next) {
    write_communicator(each);
  }
  if (journal->lacks_lines) write_lack_of_lines(journal);
  write_counts(journal);
  journal->segment_end = journal->ring.next + SEGMENT_SLOTS;
}

static void start_segment_if_due(Journal* journal) {
  if (journal->ring.next >= journal->segment_end) start_segment(journal);
}

static uint32_t stack_id(Journal* journal, uint32_t number) {
  if (!number) return 0;
  Ring* ring = &journal->ring;
  const Stack* stack = &stacks[number];
  if (has_bit(journal->defined.stacks, number)) return FIRST_STACK_ID + number;
  set_bit(journal->defined.stacks, number);
  for (int i = 0; i < stack->depth; i++) {
    uint32_t id = stack->lines[i];
    if (has_bit(journal->defined.lines, id)) continue;
    set_bit(journal->defined.lines, id);
    event_begin(ring, "frame");
    event_format(ring, ",\"id\":%u,\"line\":%d", id, lines[id].number);
    event_string(ring, "file", lines[id].file);
    event_string(ring, "function", lines[id].function);
    event_end(ring);
  }
  event_begin(ring, "stack");
  event_format(ring, ",\"id\":%u,\"frames\":[", FIRST_STACK_ID + number);
  for (int i = 0; i < stack->depth; i++) event_format(ring, i ? ",%u" : "%u", stack->lines[i]);
  event_append(ring, "]");
  event_end(ring);
  return FIRST_STACK_ID + number;
}

static bool has_peer(Kind kind) {
  return kind != ALL_REDUCE && kind != ALL_GATHER && kind != REDUCE_SCATTER && kind != ALL_TO_ALL;
}

static void write_signature(Ring* ring, const Communicator* communicator, const Call* call,
                            uint32_t id) {
  Kind kind = call->kind;
  size_t whole = call->count * (size_t)communicator->size;
  const char* dtype = kDtypes[call->dtype].name;
  event_begin(ring, "signature");
  event_format(ring, ",\"id\":%u,\"group\":\"%s\",\"kind\":\"%s\",\"backend\":\"libnccl\"", id,
               communicator->key, kKinds[kind][1]);
  if (has_peer(kind)) event_format(ring, ",\"peer\":%d", call->peer);
  if (kind != RECV) {
    event_format(ring, ",\"inputs\":[[\"%s\",[%zu]]]", dtype,
                 kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? whole : call->count);
  }
  if (kind != SEND) {
    event_format(ring, ",\"outputs\":[[\"%s\",[%zu]]]", dtype,
                 kind == ALL_GATHER || kind == ALL_TO_ALL ? whole : call->count);
  }
  event_end(ring);
}

static uint32_t signature_id(Journal* journal, const Communicator* communicator, const Call* call) {
  uint64_t peer = has_peer(call->kind) ? (uint32_t)call->peer : 0;
  uint64_t hash = mix(mix((uintptr_t)communicator, communicator->made_ns), call->count);
  hash = mix(hash, peer << 16U | (uint64_t)call->dtype << 8U | call->kind);
  Entry* entry = &journal->defined.signatures[hash % SIGNATURES_KEPT];
  if (!entry->number || entry->hash != hash) {
    *entry = (Entry){hash, FIRST_SIGNATURE_ID + journal->next_signature++ % (1U << 30U)};
    write_signature(&journal->ring, communicator, call, entry->number);
  }
  return entry->number;
}

// Returns the call's place in its lane. A message with an unknown peer has none.
static uint64_t count_call(Counts* counts, const Call* call) {
  if (!is_message(call->kind)) return ++counts->collectives;
  if (call->peer == UNKNOWN_PEER) return 0;
  return ++(call->kind == SEND ? counts->sent : counts->received)[call->peer];
}

// Records a call, and returns its slot.
static uint64_t issue(Communicator* communicator, const Call* call) {
  Journal* journal = communicator->journal;
  start_segment_if_due(journal);
  uint32_t signature = signature_id(journal, communicator, call);
  uint32_t stack = stack_id(journal, call->stack);
  uint64_t number = count_call(&communicator->calls, call);
  communicator->has_direct_calls = true;
  return ring_put(&journal->ring, ISSUE, number, signature, stack);
}

// From here on, the communicator may carry calls that its counts lack, or have in another order.
static void note_uncounted(Communicator* communicator) {
  if (communicator->is_uncounted) return;
  communicator->is_uncounted = true;
  write_group_event(communicator, "uncounted");
}

static void note_unseen_replays(Communicator* communicator) {
  if (communicator->has_unseen_replays) return;
  communicator->has_unseen_replays = communicator->is_uncounted = true;
  write_communicator(communicator);
}
