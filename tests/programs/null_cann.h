/* The parts of CANN's headers that the null driver's test programs use. */
#include <stdbool.h>

#include "../hazards/hazard.h"

enum { ACL_FLOAT = 0, ACL_INT64 = 9, HCCL_INT64 = 5, HCCL_SUM = 0, TO_DEVICE = 1, TO_HOST = 2 };

int aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes, int direction);

void *aclCreateTensor(const int64_t *shape, uint64_t dimensions, int dtype, const int64_t *strides,
                      int64_t offset, int format, const int64_t *storage_shape, uint64_t storage_dimensions,
                      void *storage);
void *aclCreateScalar(void *value, int dtype);
void *aclCreateIntArray(const int64_t *values, uint64_t count);

int HcclCommInitRootInfo(uint32_t ranks, const void *info, uint32_t rank, void **communicator);
int HcclAllReduce(void *from, void *to, uint64_t count, int dtype, int operation, void *communicator,
                  void *stream);
int HcclAllGather(void *from, void *to, uint64_t count, int dtype, void *communicator, void *stream);
int HcclRecv(void *to, uint64_t count, int dtype, uint32_t peer, void *communicator, void *stream);

static inline void *on_device(const int64_t *values, size_t count) {
  void *memory;
  REQUIRE(aclrtMalloc(&memory, count * 8, 0) == 0);
  REQUIRE(aclrtMemcpy(memory, count * 8, values, count * 8, TO_DEVICE) == 0);
  return memory;
}

static inline int64_t element(void *memory, size_t index) {
  int64_t value;
  REQUIRE(aclrtMemcpy(&value, 8, (int64_t *)memory + index, 8, TO_HOST) == 0);
  return value;
}
