// NCCL's profiler plugin: records the calls that reach NCCL without passing the Python recorder.
//
// A collective is recorded as it is called, before NCCL can block to connect. A message is recorded
// as it is launched, since only then is its peer told. No function here ever fails, as NCCL would
// print a warning, and some releases then crash.
#define _GNU_SOURCE

#include <pthread.h>
#include <sys/stat.h>

#include "callers.h"
#include "communicators.h"
#include "other_plugin.h"
#include "profiler_api.h"

#define EXPORTED __attribute__((visibility("default")))

enum { BATCH_LIMIT = 64 };

// The handle of a kernel that is not timed is its communicator's address. No other handle is an
// address, so nothing is allocated for a call, and NCCL may hand one back at any later time.
enum {
  HANDLE_KERNEL,
  HANDLE_GROUP,
  HANDLE_LAUNCH,
  HANDLE_CALL,
  HANDLE_TIMED_CALL,
  HANDLE_TIMED_KERNEL
};
typedef union {
  void* opaque;
  struct {
    uint64_t type : 3, awaits_launch : 1, is_on_default_stream : 1, dtype : 8, stack : 16,
        batch : 16;
  };
  struct {
    uint64_t type : 3, number : 61;  // of a launch
  } timed;
} Handle;

// Calls that progress together, and are finished in one place.
typedef struct {
  int count;
  struct {
    Journal* journal;
    uint64_t slot;
    bool has_no_peer;
  } calls[BATCH_LIMIT];
} Batch;

// NCCL tells of it just before it stops the kernel's event, on the same thread.
typedef struct {
  void* handle;
  uint64_t time;
} KernelEnd;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // never held while the job's code runs
static __thread Batch called, launched;
static __thread KernelEnd last_end;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

static void write_batch(const Batch* batch) {
  Journal* journal = batch->calls[0].journal;
  event_begin(&journal->ring, "batch");
  event_append(&journal->ring, ",\"ops\":[");
  for (int i = 0; i < batch->count; i++) {
    if (batch->calls[i].journal != journal) continue;
    event_append(&journal->ring, i ? "," : "");
    event_number(&journal->ring, batch->calls[i].slot);
  }
  event_append(&journal->ring, "]");
  event_end(&journal->ring);
}

static void finish_batch(Batch* batch) {
  if (batch->count > 1 && is_open_journal(batch->calls[0].journal)) write_batch(batch);
  for (int i = 0; i < batch->count; i++) {
    if (!is_open_journal(batch->calls[i].journal)) continue;
    // If the peer is still unknown, the launch has been left to another thread.
    uint32_t kind = batch->calls[i].has_no_peer ? HANDED_OVER : DONE;
    ring_put(&batch->calls[i].journal->ring, kind, batch->calls[i].slot, 0, 0);
  }
  batch->count = 0;
}

static uint64_t issue_in(Batch* batch, Communicator* communicator, const Call* call) {
  if (batch->count == BATCH_LIMIT) finish_batch(batch);
  uint64_t slot = issue(communicator, call);
  batch->calls[batch->count].journal = communicator->journal;
  batch->calls[batch->count].slot = slot;
  batch->calls[batch->count++].has_no_peer = is_message(call->kind) && call->peer == UNKNOWN_PEER;
  return slot;
}

// Returns the number of the caller's stack.
static uint32_t find_caller(Communicator* communicator) {
  uint32_t stack = communicator->is_all_torchs ? 0 : own_stack();
  bool lacks_lines = python.is_unreadable || stack_count == MOST_STACKS;
  if (!stack && lacks_lines && communicator->has_direct_calls &&
      !communicator->journal->lacks_lines) {
    communicator->journal->lacks_lines = true;
    write_lack_of_lines(communicator->journal);
  }
  return stack;
}

// Tells whether the Python recorder has counted a call. It may release the lock for a while.
static bool is_torchs(Communicator* communicator, uint32_t stack, bool is_on_callers_thread) {
  if (communicator->counts_torchs) return false;
  if (communicator->is_all_torchs) return true;
  if (!has_bit(communicator->traced, stack)) {
    release_lock();
    Search search = search_for_torch();
    take_lock();
    // torch.cuda.nccl lives in the same library as torch's backend, but passes no process group.
    const char* file = stack && stacks[stack].depth ? lines[stacks[stack].lines[0]].file : "";
    bool is_calling = search.is_calling && !strstr(file, "/torch/cuda/nccl.py");
    // A backend of somebody else's also makes DDP's calls, which no Python frame would show.
    if (!is_calling && stacks[stack].is_in_c10d) {
      communicator->is_all_torchs = true;
      note_uncounted(communicator);  // other members may not have learnt that yet
    }
    bool is_unknown = search.is_loaded && !stack && !is_on_callers_thread;
    if (is_calling || is_unknown || communicator->is_all_torchs) {
      set_bit(communicator->torchs, stack);
    }
    set_bit(communicator->traced, stack);
  }
  return has_bit(communicator->torchs, stack);
}

// The time of the first tells the supervisor which of torch's groups the communicator serves.
static void note_torchs_call(Communicator* communicator) {
  if (communicator->torch_ns) return;
  communicator->torch_ns = nanoseconds(CLOCK_MONOTONIC);
  write_communicator(communicator);
}

// Returns whether its replays are to be recorded.
static bool on_captured(Communicator* communicator, bool is_through_torch) {
  if (!process.wants_device_events) {
    if (!is_through_torch) note_unseen_replays(communicator);
    return false;
  }
  communicator->has_graphs = true;
  // Another rank may make the same call without a graph, and then it is counted with torch's.
  if (is_through_torch) note_uncounted(communicator);
  return true;
}

// From 2.29, broadcasts may be merged into another function. The others come as collectives only
// where a copy engine runs them, with no kernel.
static bool may_launch_unseen(Kind kind) {
  return kind == BROADCAST || kind == ALL_TO_ALL || kind == GATHER || kind == SCATTER;
}

static Handle on_called(Communicator* communicator, Call call, bool is_captured) {
  call.stack = find_caller(communicator);
  bool is_through_torch = is_torchs(communicator, call.stack, true);
  Handle handle = {.opaque = NULL};
  if (is_captured) {
    handle.awaits_launch = on_captured(communicator, is_through_torch);
  } else if (is_through_torch) {
    note_torchs_call(communicator);
  } else if (is_message(call.kind)) {
    // A first message blocks until its peer connects, so one record stands in until the launch.
    if (!communicator->unlaunched) {
      communicator->unlaunched = issue_in(&called, communicator, &call) + 1;
    }
    handle.awaits_launch = true;
    handle.batch = ++communicator->batch;
  } else if (communicator->has_graphs) {
    handle.awaits_launch = true;  // only launches come in order with the replays
  } else {
    issue_in(&called, communicator, &call);
  }
  if (handle.awaits_launch && may_launch_unseen(call.kind)) note_uncounted(communicator);
  handle.type = HANDLE_CALL;
  handle.dtype = call.dtype;
  handle.stack = call.stack;
  return handle;
}

static void on_launched(Communicator* communicator, Call call, Handle origin) {
  if (is_message(call.kind)) {
    if (communicator->unlaunched && origin.batch == communicator->batch) {
      ring_put(&communicator->journal->ring, DONE, communicator->unlaunched - 1, 0, 0);
      communicator->unlaunched = 0;
    }
  } else {
    // By now a broadcast or an all_gather is counted in bytes.
    call.count = call.count * kDtypes[call.dtype].bytes / kDtypes[origin.dtype].bytes;
    call.dtype = origin.dtype;
    // NCCL sorts a kernel's collectives, and a rank without graphs counts them as they are called.
    if (launched.count) note_uncounted(communicator);
  }
  issue_in(&launched, communicator, &call);
}

// Version 4 tells of a call only at its launch, and not whether it is captured or replayed.
static void on_launched_v4(Communicator* communicator, Call call, const Event* event) {
  if (is_torchs(communicator, call.stack, false)) {
    note_torchs_call(communicator);
    if (communicator->has_direct_calls && !call.stack) note_uncounted(communicator);
    return;
  }
  if (!is_message(call.kind)) {
    // NCCL does not count a call that it captures.
    uint64_t number = event->collective_launched.number + 1;
    if (communicator->numbers[call.kind] == number) note_unseen_replays(communicator);
    communicator->numbers[call.kind] = number;
  }
  issue_in(&launched, communicator, &call);
}

// Returns a call of the kind KINDS for one that is not to be recorded.
static Call call_of(const Communicator* communicator, uint64_t type, const Event* event) {
  Call call = {.kind = KINDS};
#define CALL(fields, its_peer)                                                      \
  ((Call){kind_of(event->fields.function), dtype_of(event->fields.dtype), its_peer, \
          event->fields.count, 0})
  if (type == EVENT_COLLECTIVE_CALLED) {
    call = CALL(collective_called, event->collective_called.root);
  } else if (type == EVENT_MESSAGE_CALLED) {
    call = CALL(message_called, UNKNOWN_PEER);
  } else if (type == EVENT_COLLECTIVE_LAUNCHED) {
    call = CALL(collective_launched, event->collective_launched.root);
  } else if (type == EVENT_MESSAGE_LAUNCHED) {
    call = CALL(message_launched, event->message_launched.peer);
  }
#undef CALL
  bool has_peer_outside = type != EVENT_MESSAGE_CALLED && has_peer(call.kind) &&
                          (call.peer < 0 || call.peer >= communicator->size);
  // Programs differ in whether they post an empty message, and NCCL ignores an empty collective.
  if (!call.count || has_peer_outside) call.kind = KINDS;
  return call;
}

static void count_kernel(Communicator* communicator, int change) {
  if (is_open_communicator(communicator) && communicator->kernels_running + change >= 0) {
    communicator->kernels_running += change;
    show_if_busy(communicator);
  }
}

// NCCL takes a kernel's end from its first thread. In a tree, that one is done once it has passed
// its data up, so a rank seems not to wait unless the data overflows the channels' buffers.
static bool may_end_early(const Call* call, const Event* event) {
  enum { BUFFERED_ELEMENTS = 2 << 20 };  // of two bytes, in a channel's default 4 MiB
  if (is_message(call->kind) || !event->collective_launched.algorithm) return false;
  return !strcasecmp(event->collective_launched.algorithm, "tree") &&
         call->count <= (uint64_t)BUFFERED_ELEMENTS * event->collective_launched.channels;
}

static Handle timed_launch(Communicator* communicator, const Call* call, const Event* event) {
  int channels = is_message(call->kind) ? event->message_launched.channels
                                        : event->collective_launched.channels;
  uint32_t flags = (Handle){.opaque = event->parent}.is_on_default_stream ? ON_DEFAULT_STREAM : 0;
  uint64_t number = 0;
  if (may_end_early(call, event)) {
    count_call(&communicator->launches, call);
  } else {
    number = note_launch(communicator, call, channels, flags);
  }
  return (Handle){.timed = {HANDLE_TIMED_CALL, number}};
}

static void* start_kernel(Communicator* communicator, const Event* event) {
  Handle origin = {.opaque = event->parent}, handle = {.opaque = communicator};
  take_lock();
  count_kernel(communicator, 1);
  Launch* launch = origin.type == HANDLE_TIMED_CALL ? launch_numbered(origin.timed.number) : NULL;
  if (launch && launch->communicator == communicator) {
    start_channel(launch, event->kernel.began);
    handle = (Handle){.timed = {HANDLE_TIMED_KERNEL, launch->number}};
  }
  release_lock();
  return handle.opaque;
}

static void stop_kernel(Handle handle) {
  take_lock();
  Launch* launch = handle.type == HANDLE_KERNEL ? NULL : launch_numbered(handle.timed.number);
  if (handle.type == HANDLE_KERNEL) count_kernel(handle.opaque, -1);
  if (launch && launch->communicator->journal) {
    count_kernel(launch->communicator, -1);
    stop_channel(launch, last_end.handle == handle.opaque ? last_end.time : 0);
  }
  release_lock();
}

static void* start(Communicator* communicator, uint64_t type, const Event* event, int version) {
  if (type == EVENT_GROUP) return (Handle){.type = HANDLE_GROUP}.opaque;
  if (type == EVENT_LAUNCH) return (Handle){.type = HANDLE_LAUNCH}.opaque;
  if (type == EVENT_KERNEL) return start_kernel(communicator, event);
  Handle handle = {.type = HANDLE_CALL}, origin = {.opaque = event->parent};
  bool is_launch = type == EVENT_COLLECTIVE_LAUNCHED || type == EVENT_MESSAGE_LAUNCHED;
  if (!communicator || !communicator->journal) return NULL;
  bool is_timed = is_launch && communicator->journal->kernels;
  if (is_launch && version > 4 && !origin.awaits_launch && !is_timed) return handle.opaque;
  Call call = call_of(communicator, type, event);
  if (call.kind == KINDS) return handle.opaque;
  int jobs_errno = errno;
  take_lock();
  if (!is_launch) {
    bool is_captured = type == EVENT_MESSAGE_CALLED ? event->message_called.is_captured
                                                    : event->collective_called.is_captured;
    void* stream = type == EVENT_MESSAGE_CALLED ? event->message_called.stream
                                                : event->collective_called.stream;
    handle = on_called(communicator, call, is_captured);
    handle.is_on_default_stream = (uintptr_t)stream <= LAST_DEFAULT_STREAM;
  } else if (version > 4) {
    call.stack = origin.stack;
    if (origin.awaits_launch) on_launched(communicator, call, origin);
  } else {
    call.stack = find_caller(communicator);
    on_launched_v4(communicator, call, event);
  }
  if (is_timed) handle = timed_launch(communicator, &call, event);
  release_lock();
  errno = jobs_errno;
  return handle.opaque;
}

static int start_v4(void* context, void** handle, const Event* event) {
  *handle = start(context, *(const uint8_t*)event, event, 4);
  return 0;
}

static int start_v5(void* context, void** handle, const Event* event) {
  *handle = start(context, event->type, event, 5);
  return 0;
}

static int change(void* opaque, int state, void* details) {
  if (state == KERNEL_ENDED && details) last_end = (KernelEnd){opaque, *(const uint64_t*)details};
  return 0;
}

static int stop(void* opaque) {
  Handle handle = {.opaque = opaque};
  if (handle.type == HANDLE_CALL || handle.type == HANDLE_TIMED_CALL) return 0;
  if (handle.type == HANDLE_KERNEL || handle.type == HANDLE_TIMED_KERNEL) {
    stop_kernel(handle);
    return 0;
  }
  Batch* batch = handle.type == HANDLE_GROUP ? &called : &launched;
  if (batch->count) {
    take_lock();
    finish_batch(batch);
    release_lock();
  }
  return 0;
}

static int finalize(void* context) {
  take_lock();
  if (is_open_communicator(context)) close_communicator(context);
  release_lock();
  return 0;
}

static void on_process_exit(int status, void* unused) {
  (void)unused;
  // A signal handler may call exit() on a thread that holds the lock.
  struct timespec deadline = {time(NULL) + 2, 0};
  if (pthread_mutex_timedlock(&lock, &deadline)) return;
  for (Journal* journal = process.journals; journal; journal = journal->next) {
    write_exit(journal, status);
  }
  release_lock();
}

static void after_fork_in_child(void) {
  forget_parents_journals();
  called.count = launched.count = 0;
  release_lock();
}

static const char* find_spool(void) {
  const char* spool = getenv("COMMSAN_NCCL_SPOOL");
  struct stat status;
  return spool && !stat(spool, &status) ? spool : NULL;
}

static void start_once(void) {
  const char* spool = find_spool();
  Dl_info own;
  // NCCL unloads the plugin with its last communicator, but the ring must last as the process does.
  if (!spool || !dladdr(&lock, &own) || !dlopen(own.dli_fname, RTLD_NOW | RTLD_NODELETE)) return;
  process.spool = strdup(spool);
  process.wants_device_events = number_in("COMMSAN_NCCL_DEVICE_EVENTS", 0);
  find_python();
  pthread_atfork(take_lock, release_lock, after_fork_in_child);
#ifdef __GLIBC__
  on_exit(on_process_exit, NULL);
#endif
}

// The mask is one for all communicators, and NCCL reads it at every call.
static Communicator* init(int* mask, int events, uint64_t id, const char* name, int size,
                          int rank) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
  if (!process.spool || rank < 0 || rank >= size) return NULL;
  take_lock();
  Communicator* communicator = open_communicator(id, name, size, rank);
  release_lock();
  if (communicator) {
    events |= EVENT_LAUNCH | EVENT_MESSAGE_LAUNCHED;
    if (process.wants_device_events) events |= EVENT_COLLECTIVE_LAUNCHED | EVENT_KERNEL;
    __atomic_store_n(mask, events, __ATOMIC_RELAXED);
  }
  return communicator;
}

static int init_v4(void** context, int* mask, const char* name, uint64_t id, int nodes, int size,
                   int rank, void* logger) {
  (void)logger;
  Communicator* communicator = *context =
      init(mask, EVENT_COLLECTIVE_LAUNCHED, id, name, size, rank);
  if (!communicator || process.wants_device_events) return 0;
  take_lock();
  communicator->hides_graphs = true;
  // Between nodes, some ranks tell of a graph's calls when it is captured, and some at each replay.
  communicator->is_uncounted = nodes > 1;
  write_communicator(communicator);
  release_lock();
  return 0;
}

static int init_v5(void** context, uint64_t id, int* mask, const char* name, int nodes, int size,
                   int rank, void* logger) {
  (void)logger, (void)nodes;
  int events = EVENT_GROUP | EVENT_COLLECTIVE_CALLED | EVENT_MESSAGE_CALLED;
  *context = init(mask, events, id, name, size, rank);
  return 0;
}

static int init_too_old(void** context, int* mask) {
  const char* spool = find_spool();
  if (spool) leave_note(spool, ".old-nccl", "");
  *context = NULL;
  *mask = 0;
  return 0;
}

static int ignore_start(void* context, void** handle, const void* event) {
  (void)context, (void)event;
  *handle = NULL;
  return 0;
}

static int ignore_change(void* handle, int state, void* details) {
  (void)handle, (void)state, (void)details;
  return 0;
}

static int ignore(void* unused) {
  (void)unused;
  return 0;
}

// Returns the interface of one version, or NULL. NCCL asks for each from the newest that it knows.
static void* profiler_for(int version) {
  static ProfilerV5 v5 = {"commsan", init_v5, start_v5, stop, change, finalize};
  static ProfilerV4 v4 = {"commsan", init_v4, start_v4, stop, change, finalize};
  static OldProfiler old = {"commsan", init_too_old, ignore_start, ignore, ignore_change, ignore};
  static OtherPlugin other;
  static int newest;
  if (!other.library) find_by_default_name(&other);
  // From version 5, NCCL would fall back on that one. From version 8 it loads it beside ours.
  if (!newest) newest = version;
  if (!other.library && newest >= 5 && newest < 8) find_in_network_plugin(&other);
  if (other.library) {
    const char* spool = find_spool();
    if (spool) leave_note(spool, ".other-plugin", other.path);
    return profiler_in(other.library, version);
  }
  return version > 5 ? NULL : version == 5 ? &v5 : version == 4 ? (void*)&v4 : (void*)&old;
}

// dlsym runs an indirect function and returns its result, so NCCL can be handed another's plugin.
typedef void (*Function)(void);
#define EXPORT_VERSION(n)                                               \
  static Function find_v##n(void) { return (Function)profiler_for(n); } \
  EXPORTED void ncclProfiler_v##n(void) __attribute__((ifunc("find_v" #n)));
EXPORT_VERSION(1)
EXPORT_VERSION(2)
EXPORT_VERSION(3)
EXPORT_VERSION(4)
EXPORT_VERSION(5)
EXPORT_VERSION(6)
EXPORT_VERSION(7)
EXPORT_VERSION(8)
EXPORT_VERSION(9)
EXPORT_VERSION(10)
EXPORT_VERSION(11)
EXPORT_VERSION(12)
