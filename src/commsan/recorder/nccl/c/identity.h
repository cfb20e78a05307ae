// Which rank a process is, where no init_process_group has said so.
#pragma once

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cpython.h"
#include "ring.h"

typedef struct {
  int rank, size;
  char address[160];  // what follows its last colon names the world
} World;

// The variables in which a launcher gives the rank, the size, and something that names the job.
static const char* const kLaunchers[][3] = {
    {"RANK", "WORLD_SIZE", "MASTER_PORT"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
    {"PMI_RANK", "PMI_SIZE", "PMI_JOBID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}};

static int number_in(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  char* end = NULL;
  long number = text ? strtol(text, &end, 10) : -1;
  return number >= 0 && number <= 1 << 20 && end != text && !*end ? (int)number : otherwise;
}

static World world_of_communicator(const char* key, int rank, int size) {
  World world = {.rank = rank, .size = size};
  snprintf(world.address, sizeof world.address, "nccl:%s", strchr(key, '/') + 1);
  return world;
}

static bool has_python_ring(const char* spool, pid_t pid) {
  char ending[32];
  snprintf(ending, sizeof ending, "-%d.ring", pid);
  DIR* folder = opendir(spool);
  bool found = false;
  for (struct dirent* each; folder && !found && (each = readdir(folder));) {
    const char* from_pid = strchr(each->d_name, '-');
    found = from_pid && !strcmp(from_pid, ending);
  }
  if (folder) closedir(folder);
  return found;
}

// Tells whether the parent was started with the value that this process has for a variable.
static bool parent_shares(const char* variable) {
  char path[32], *entry = NULL;
  snprintf(path, sizeof path, "/proc/%d/environ", getppid());
  const char* own = getenv(variable);
  FILE* file = own ? fopen(path, "re") : NULL;
  size_t room = 0, length = strlen(variable);
  bool found = false;
  while (file && !found && getdelim(&entry, &room, 0, file) > 0) {
    found = !strncmp(entry, variable, length) && entry[length] == '=' &&
            !strcmp(entry + length + 1, own);
  }
  if (file) fclose(file);
  free(entry);
  return found;
}

static bool parent_runs_same_program(void) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%d/exe", getppid());
  struct stat own, parents;
  return !stat("/proc/self/exe", &own) && !stat(path, &parents) && own.st_dev == parents.st_dev &&
         own.st_ino == parents.st_ino;
}

// A rank's workers inherit its variables. So does a rank from a shell, or from the supervisor.
static bool is_parents_rank(const char* const launcher[], const char* spool) {
  return has_python_ring(spool, getppid()) ||
         (parent_runs_same_program() && parent_shares("COMMSAN_NCCL_SPOOL") &&
          parent_shares(launcher[0]) && parent_shares(launcher[1]));
}

// A launcher that started fewer processes than a communicator has members did not start these.
static bool find_launchers_world(World* world, int least_size, const char* spool) {
  for (size_t i = 0; i < sizeof kLaunchers / sizeof *kLaunchers; i++) {
    int rank = number_in(kLaunchers[i][0], -1), size = number_in(kLaunchers[i][1], 0);
    if (rank < 0 || rank >= size || size < least_size) continue;
    if (is_parents_rank(kLaunchers[i], spool)) return false;
    char host[96], job[48];
    copy_text(host, sizeof host, getenv("MASTER_ADDR"));
    copy_text(job, sizeof job, getenv(kLaunchers[i][2]));
    *world = (World){.rank = rank, .size = size};
    snprintf(world->address, sizeof world->address, "%s:%s", host, job);
    return true;
  }
  return false;
}

// The interpreter calls this on its main thread, with the GIL.
static int call_python_recorder(void* argument) {
  const World* world = argument;
  void* (*from_sys)(const char*);
  void* (*call)(void*, const char*, ...);
  void (*release)(void*);
  int (*is_raised)(void*);
  void (*clear)(void);
  void** exception;
  if (!(FIND(from_sys, "PySys_GetObject") && FIND(call, "PyObject_CallFunction") &&
        FIND(release, "Py_DecRef") && FIND(is_raised, "PyErr_ExceptionMatches") &&
        FIND(clear, "PyErr_Clear") && FIND(exception, "PyExc_Exception"))) {
    return 0;
  }
  void* hook = from_sys("_commsan_on_nccl");
  if (!hook) return 0;
  void* result = call(hook, "iis", world->rank, world->size, world->address);
  if (!result && !is_raised(*exception)) return -1;  // Ctrl-C or an exit, which is the job's
  release(result);
  clear();
  return 0;
}

// Has the Python recorder follow this process's threads and its end. `world` must outlive this.
static void start_python_recorder(World* world) {
  if (python_runs() && python.call_later) python.call_later(call_python_recorder, world);
}
