// Rank 1 passes one element more, or with an argument makes no call and sleeps.
#include "program.h"

int main(int count, char** arguments) {
  static float data[17];
  (void)arguments;
  ncclComm_t world = join();
  if (count == 1 || own_rank() != 1) {
    ncclAllReduce(data, data, 16 + (own_rank() == 1), ncclFloat32, ncclSum, world, NULL);
  }
  sleep(count == 1 ? 1 : 600);
  return 0;
}
