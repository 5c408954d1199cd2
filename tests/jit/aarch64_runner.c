// Reads a block of memory and a list of calls, makes the calls, and writes the block out again.

#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

typedef void (*Kernel)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
extern const Kernel kernels[];

int main(void) {
  int64_t block[2];  // its address and its size
  if (fread(block, sizeof block, 1, stdin) != 1) return 1;
  void* memory = mmap((void*)block[0], block[1], PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (memory == MAP_FAILED || fread(memory, block[1], 1, stdin) != 1) return 1;
  for (int64_t call[7]; fread(call, sizeof call, 1, stdin) == 1;)
    kernels[call[0]](call[1], call[2], call[3], call[4], call[5], call[6]);
  return fwrite(memory, block[1], 1, stdout) != 1;
}
