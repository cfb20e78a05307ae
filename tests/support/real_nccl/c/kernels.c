// A kernel's only effect: it tells the profiler that it has started and that it has completed.
//
// It does so in two arrays of pinned memory, which one thread allocates for each communicator,
// "started" first. They are known by their size: 64 channels of 64 marks.
#include "kernels.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "stand_in.h"

enum { kMarksOfAChannel = 64, kMarks = 64 * kMarksOfAChannel };

struct Mark {
  uint64_t kernel, time;
};

struct Array {
  struct Mark* marks;
  bool of_completed;
  struct Array* next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct Array* arrays;
static uint64_t reached[2] = {1ull << 60, 1ull << 60};

static void write_marks(bool all) {
  for (struct Array* array = arrays; array; array = array->next) {
    uint64_t kernel = reached[array->of_completed];
    if (!all && array->marks[0].kernel == kernel) continue;
    for (int i = 0; i < kMarks; i++) {
      __atomic_store_n(&array->marks[i].kernel, kernel, __ATOMIC_RELEASE);
    }
  }
}

void notice_pinned_memory(void* memory, size_t size) {
  static __thread unsigned noticed;
  if (size != kMarks * sizeof(struct Mark)) return;
  struct Array* array = malloc(sizeof *array);
  pthread_mutex_lock(&lock);
  *array = (struct Array){memory, noticed++ % 2, arrays};
  arrays = array;
  pthread_mutex_unlock(&lock);
}

// NCCL clears an array after it has allocated it, so a new one gets its marks here.
int launch_kernel(void) {
  pthread_mutex_lock(&lock);
  write_marks(false);
  pthread_mutex_unlock(&lock);
  return kSuccess;
}

int host_cudaLaunchKernel(void) { return launch_kernel(); }

int host_cudaGetFuncBySymbol(void** function, void* symbol) {
  *function = symbol;
  return kSuccess;
}

void stand_in_time_kernel(uint64_t number, uint64_t started, uint64_t completed) {
  pthread_mutex_lock(&lock);
  for (struct Array* array = arrays; array; array = array->next) {
    for (int i = (int)(number % kMarksOfAChannel); i < kMarks; i += kMarksOfAChannel) {
      array->marks[i].time = array->of_completed ? completed : started;
    }
  }
  pthread_mutex_unlock(&lock);
}

void stand_in_set_kernels(uint64_t started, uint64_t completed) {
  pthread_mutex_lock(&lock);
  reached[0] = started;
  reached[1] = completed;
  write_marks(true);
  pthread_mutex_unlock(&lock);
}
