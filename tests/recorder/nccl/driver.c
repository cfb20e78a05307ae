// Plays NCCL's part, with threads, forks and arguments that the real one seldom passes.
//
// It prints how many collectives, sends and receives each thread made on its lasting communicator.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "profiler_api.h"

enum { THREADS = 4, SIZE = 5, STEPS = 2500 };

static ProfilerV5* profiler;
static unsigned first_seed;
static int mask;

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

static void message(void* context, const char* function, int peer, size_t count) {
  Event call = {EVENT_MESSAGE_CALLED, .message_called = {function, count, "ncclInt64"}};
  void* origin = begin(context, call);
  void* launch = begin(context, (Event){EVENT_LAUNCH});
  profiler->stop(
      begin(context, (Event){EVENT_MESSAGE_LAUNCHED, origin,
                             .message_launched = {function, 0, "ncclInt64", count, peer}}));
  profiler->stop(launch);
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
      pid_t child = fork();
      if (!child) {
        collective(lasting, "AllReduce", "ncclFloat32", 1);
        profiler->finalize(lasting);
        _exit(0);
      }
      int status;
      if (waitpid(child, &status, 0) < 0 || status) abort();
    }
  }
  printf("%u %u %u %u\n", 1 + thread, counts[0], counts[1], counts[2]);
  return NULL;
}

int main(int count, char** arguments) {
  (void)count;
  first_seed = atoi(arguments[1]);
  profiler = dlsym(dlopen(arguments[2], RTLD_NOW), "ncclProfiler_v5");
  pthread_t threads[THREADS];
  for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void*)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  return 0;
}
