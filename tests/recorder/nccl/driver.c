// Plays NCCL's part, with threads, forks and arguments that the real one seldom passes.
//
// It prints how many collectives, sends and receives each thread made on its lasting communicator.
// If the plugin asks for kernel events, another thread tells of each message's, as NCCL's does.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "profiler_api.h"

enum { THREADS = 4, SIZE = 5, STEPS = 2500, CHANNELS = 3 };

typedef struct {
  void *context, *launch;
  uint64_t count;
} Queued;

static ProfilerV5* profiler;
static unsigned first_seed;
static int mask, queue[2];
static bool is_timed;

static void* make(uint64_t id, const char* name) {
  void* context;
  profiler->init(&context, id, &mask, name, 1, SIZE, 2, NULL);
  return context;
}

static void* begin(void* context, Event event) {
  void* handle;
  profiler->start(context, &handle, &event);
  return handle;
}

static void collective(void* context, const char* function, const char* dtype, size_t count) {
  Event event = {EVENT_COLLECTIVE_CALLED, .collective_called = {function, count, dtype, 1}};
  profiler->stop(begin(context, event));
}

static void* start_channel(void* context, void* launch, uint64_t time) {
  return begin(context, (Event){EVENT_KERNEL, launch, .kernel = {0, time}});
}

static void stop_channel(void* channel, uint64_t time) {
  profiler->change(channel, KERNEL_ENDED, &time);
  profiler->stop(channel);
}

static void* launch_collective(void* context, size_t count, uint8_t channels) {
  Event event = {EVENT_COLLECTIVE_LAUNCHED,
                 .collective_launched = {0, "AllReduce", 0, 0, count, 0, "ncclInt8", channels}};
  void* launch = begin(context, event);
  profiler->stop(launch);
  return launch;
}

// A message of n elements runs from 100n to 1000n, on channels that end one by one.
static void* run_kernels(void* unused) {
  static const uint64_t kLateness[CHANNELS] = {5, 0, 9};
  for (Queued each; read(queue[0], &each, sizeof each) > 0;) {
    for (int i = 0; i < CHANNELS; i++) {
      void* channel = start_channel(each.context, each.launch, 100 * each.count + kLateness[i]);
      stop_channel(channel, 1000 * each.count - kLateness[i]);
    }
  }
  return unused;
}

// Only those of 1, 2 and 3 elements have times that can be recorded.
static void run_odd_kernels(void) {
  void* context = make(99, NULL);
  void* lasting = start_channel(context, launch_collective(context, 1, 1), 10);
  void* uncounted = launch_collective(context, 2, 0);
  void *first = start_channel(context, uncounted, 21),
       *second = start_channel(context, uncounted, 20);
  stop_channel(first, 29);
  stop_channel(second, 28);
  stop_channel(start_channel(context, uncounted, 22), 27);
  stop_channel(start_channel(context, launch_collective(context, 4, 1), 50), 40);
  stop_channel(start_channel(context, launch_collective(context, 5, 1), 0), 0);
  profiler->stop(start_channel(context, launch_collective(context, 6, 1), 60));
  void* forgotten = launch_collective(context, 7, 1);
  for (int i = 0; i < 20000; i++) launch_collective(context, 8, 1);
  stop_channel(start_channel(context, forgotten, 70), 79);
  stop_channel(start_channel(context, launch_collective(context, 3, 1), 30), 39);
  stop_channel(lasting, 90);
  void* aborted = start_channel(context, launch_collective(context, 9, 1), 91);
  profiler->finalize(context);
  stop_channel(aborted, 99);
}

static void message(void* context, const char* function, int peer, size_t count) {
  Event call = {EVENT_MESSAGE_CALLED, .message_called = {function, count, "ncclInt64"}};
  void* origin = begin(context, call);
  void* launch = begin(context, (Event){EVENT_LAUNCH});
  Event event = {EVENT_MESSAGE_LAUNCHED, origin,
                 .message_launched = {function, 0, "ncclInt64", count, peer, CHANNELS}};
  Queued queued = {context, begin(context, event), count};
  profiler->stop(queued.launch);
  profiler->stop(launch);
  if (is_timed && write(queue[1], &queued, sizeof queued) < 0) abort();
}

static void* work(void* argument) {
  unsigned thread = (uintptr_t)argument, seed = first_seed * THREADS + thread;
  unsigned counts[3] = {0};
  void* lasting = make(1 + thread, "a \"name\\");
  for (int step = 0; step < STEPS; step++) {
    void* group = begin(lasting, (Event){EVENT_GROUP});
    for (int calls = step % 500 ? 1 : 150; calls; calls--) {
      int choice = rand_r(&seed) % 3;
      size_t count = 1 + rand_r(&seed) % 9;
      if (choice) message(lasting, choice == 1 ? "Send" : "Recv", rand_r(&seed) % SIZE, count);
      if (!choice) collective(lasting, "AllGather", rand_r(&seed) % 2 ? "Unknown" : NULL, count);
      counts[choice]++;
    }
    collective(lasting, "PutSignal", NULL, 1);
    collective(lasting, NULL, NULL, 1);
    if (step % 100 == 0) {
      message(lasting, "Send", SIZE, 1);
      void* brief = make(100 + thread * STEPS + step, (const char*)8);
      void* kernel = begin(brief, (Event){EVENT_KERNEL});
      collective(brief, "AllReduce", "ncclFloat32", SIZE_MAX);
      profiler->finalize(brief);
      profiler->stop(kernel);
    }
    profiler->stop(group);
    if (step == STEPS / 2 && !thread) {
      void* running = start_channel(lasting, launch_collective(lasting, 1, 1), 100);
      pid_t child = fork();
      if (!child) {
        stop_channel(running, 200);
        collective(lasting, "AllReduce", "ncclFloat32", 1);
        profiler->finalize(lasting);
        _exit(0);
      }
      int status;
      if (waitpid(child, &status, 0) < 0 || status) abort();
      profiler->stop(running);
    }
  }
  printf("%u %u %u %u\n", 1 + thread, counts[0], counts[1], counts[2]);
  return NULL;
}

int main(int count, char** arguments) {
  (void)count;
  first_seed = atoi(arguments[1]);
  profiler = dlsym(dlopen(arguments[2], RTLD_NOW), "ncclProfiler_v5");
  pthread_t threads[THREADS], proxy;
  is_timed = getenv("COMMSAN_NCCL_DEVICE_EVENTS");
  if (is_timed) run_odd_kernels();
  if (pipe(queue)) abort();
  pthread_create(&proxy, NULL, run_kernels, NULL);
  for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void*)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  close(queue[1]);
  pthread_join(proxy, NULL);
  return 0;
}
