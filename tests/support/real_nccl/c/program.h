// For ranks written in C. NCCL's own header needs CUDA's, so its functions are declared here.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "stand_in.h"

typedef struct ncclComm* ncclComm_t;
typedef struct {
  char bytes[128];
} ncclUniqueId;
enum { ncclInt64 = 4, ncclFloat32 = 7, ncclSum = 0 };

int ncclGetUniqueId(ncclUniqueId* id);
int ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank);
int ncclCommDestroy(ncclComm_t comm);
int ncclAllReduce(const void* from, void* to, size_t count, int dtype, int op, ncclComm_t comm,
                  void* stream);
int ncclBroadcast(const void* from, void* to, size_t count, int dtype, int root, ncclComm_t comm,
                  void* stream);
int ncclSend(const void* from, size_t count, int dtype, int peer, ncclComm_t comm, void* stream);
int ncclRecv(void* to, size_t count, int dtype, int peer, ncclComm_t comm, void* stream);

static inline int own_rank(void) { return atoi(getenv("REAL_NCCL_RANK")); }

// As `join` in library.py, with whose ranks it can share a job.
static inline ncclComm_t join(void) {
  char path[4096], partial[4096];
  snprintf(path, sizeof path, "%s/world.id", getenv("REAL_NCCL_MEETING"));
  snprintf(partial, sizeof partial, "%s/world.partial", getenv("REAL_NCCL_MEETING"));
  stand_in_use_device(own_rank());
  ncclUniqueId id;
  FILE* file;
  if (own_rank() == 0) {
    if (ncclGetUniqueId(&id) || !(file = fopen(partial, "w"))) abort();
    if (!fwrite(&id, sizeof id, 1, file) || fclose(file) || rename(partial, path)) abort();
  }
  while (!(file = fopen(path, "r"))) usleep(5000);
  if (!fread(&id, sizeof id, 1, file) || fclose(file)) abort();
  ncclComm_t world;
  if (ncclCommInitRank(&world, atoi(getenv("REAL_NCCL_WORLD_SIZE")), id, own_rank())) abort();
  return world;
}
