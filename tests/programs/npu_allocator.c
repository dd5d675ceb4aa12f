/* An allocator for torch_npu's NPUPluggableAllocator, with no statistics. */
#include "standin.h"

void *allocate(long bytes, int device, void *stream) {
  void *memory = NULL;
  (void)device, (void)stream;
  aclrtMalloc(&memory, (size_t)bytes, 0);
  return memory;
}

void release(void *memory, long bytes, int device, void *stream) {
  (void)bytes, (void)device, (void)stream;
  aclrtFree(memory);
}
