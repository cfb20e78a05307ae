#include "program.h"

int main(void) {
  static float data[16];
  ncclComm_t world = join();
  return ncclAllReduce(data, data, 16, ncclFloat32, ncclSum, world, NULL) || ncclCommDestroy(world);
}
