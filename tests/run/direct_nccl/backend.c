// Built under the name of torch's library, from which its NCCL backend makes its calls.
#include "program.h"

int all_reduce(ncclComm_t communicator, void* buffer, int count) {
  return ncclAllReduce(buffer, buffer, count, ncclFloat32, ncclSum, communicator, NULL) != 0;
}
