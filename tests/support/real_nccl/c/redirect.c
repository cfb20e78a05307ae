// Points libnccl at the stand-in as the two are loaded, in this process's memory only.
//
// libnccl has the CUDA runtime linked in statically, so no library can be put in its place.
// Instead each of the runtime's functions gets a jump as its first instruction.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "offsets.h"
#include "stand_in.h"

static const struct {
  const char* replacement;
  uintptr_t offset;
} kFunctions[] = {CUDA_FUNCTIONS};

static int succeed(void) { return kSuccess; }

static void overwrite(uintptr_t address, const void* bytes, size_t size) {
  uintptr_t page = address & -(uintptr_t)getpagesize();
  if (mprotect((void*)page, address + size - page, PROT_READ | PROT_WRITE | PROT_EXEC)) {
    perror("the stand-in for CUDA cannot write to libnccl");
    abort();
  }
  memcpy((void*)address, bytes, size);
}

static void jump(uintptr_t from, void* to) {
  // mov r11, to; jmp r11. That register holds no argument.
  unsigned char code[13] = {0x49, 0xbb, [10] = 0x41, 0xff, 0xe3};
  memcpy(code + 2, &to, sizeof to);
  overwrite(from, code, sizeof code);
}

// Lists the files that NCCL makes in /dev/shm, so that the test can remove those that are left.
static int make_segment(char* path) {
  int segment = mkstemp(path);
  const char* list = getenv("REAL_NCCL_SEGMENTS");
  int file = segment >= 0 && list ? open(list, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (file >= 0) {
    dprintf(file, "%s\n", path);
    close(file);
  }
  return segment;
}

// NCCL spins while it waits for a peer, which on a machine with few cores keeps that peer waiting.
static ssize_t receive(int socket, void* bytes, size_t size, int flags) {
  ssize_t received = recv(socket, bytes, size, flags);
  if (received < 0 && errno == EAGAIN) sched_yield();
  return received;
}

static void replace_import(uintptr_t slot, void* function) {
  overwrite(slot, &function, sizeof function);
}

__attribute__((constructor)) static void redirect(void) {
  void* stand_in = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_NOLOAD);
  struct link_map* nccl;
  dlinfo(dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD), RTLD_DI_LINKMAP, &nccl);
  for (size_t i = 0; i < sizeof kFunctions / sizeof *kFunctions; i++) {
    void* replacement = dlsym(stand_in, kFunctions[i].replacement);
    jump(nccl->l_addr + kFunctions[i].offset, replacement ? replacement : succeed);
  }
  replace_import(nccl->l_addr + MKSTEMP_SLOT, make_segment);
  replace_import(nccl->l_addr + RECV_SLOT, receive);
}
