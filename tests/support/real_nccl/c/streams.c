// Streams are always idle. A graph keeps only the functions that NCCL asks the host to run.
#include <pthread.h>
#include <stdlib.h>

#include "stand_in.h"

struct Call {
  void (*function)(void*);
  void* argument;
};

struct Calls {
  struct Call* items;
  int count;
};

struct Graph {
  struct Calls host_nodes, destructors;
};

// While a thread captures, every stream that it uses counts as captured.
static __thread struct Graph* capturing;

static void append(struct Calls* calls, struct Call call) {
  calls->items = realloc(calls->items, (calls->count + 1) * sizeof call);
  calls->items[calls->count++] = call;
}

static void* run_each(void* list) {
  struct Calls* calls = list;
  for (int i = 0; i < calls->count; i++) calls->items[i].function(calls->items[i].argument);
  return NULL;
}

// CUDA runs host functions on a thread of its own, which has none of the caller's frames.
static void run_on_another_thread(struct Calls calls) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_each, &calls)) abort();
  pthread_join(thread, NULL);
}

struct Graph* stand_in_begin_capture(void) { return capturing = calloc(1, sizeof *capturing); }

void stand_in_end_capture(void) { capturing = NULL; }

int stand_in_count_host_nodes(struct Graph* graph) { return graph->host_nodes.count; }

void stand_in_replay(struct Graph* graph) { run_on_another_thread(graph->host_nodes); }

// The graph stays allocated, since its address is its id, which must not come again.
void stand_in_destroy_graph(struct Graph* graph) {
  run_on_another_thread(graph->destructors);
  graph->host_nodes.count = graph->destructors.count = 0;
}

static int make_handle(uintptr_t* handle) {
  static uintptr_t last = 0x1000;
  *handle = __atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
  return kSuccess;
}

int host_cudaStreamCreateWithFlags(uintptr_t* stream) { return make_handle(stream); }

int host_cudaEventCreate(uintptr_t* event) { return make_handle(event); }

int host_cudaEventCreateWithFlags(uintptr_t* event) { return make_handle(event); }

int host_cudaMemPoolCreate(uintptr_t* pool) { return make_handle(pool); }

int host_cudaUserObjectCreate(uintptr_t* object, void* argument, void (*destroy)(void*)) {
  if (capturing) append(&capturing->destructors, (struct Call){destroy, argument});
  return make_handle(object);
}

int host_cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  struct Call call = {function, argument};
  if (capturing) {
    append(&capturing->host_nodes, call);
  } else {
    run_on_another_thread((struct Calls){&call, 1});
  }
  return kSuccess;
}

int host_cudaStreamIsCapturing(void* stream, int* active) {
  *active = capturing != NULL;
  return kSuccess;
}

int host_cudaStreamGetCaptureInfo(void* stream, int* active, uint64_t* id, struct Graph** graph) {
  if (id) *id = (uintptr_t)capturing;
  if (graph) *graph = capturing;
  return host_cudaStreamIsCapturing(stream, active);
}
