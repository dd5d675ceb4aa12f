/* Calls operators as torch_npu does, with signatures that fill the registers in different ways. */
#include <pthread.h>

#include "null_cann.h"

#define RESULTS uint64_t *workspace, void **executor
typedef int Launch(void *workspace, uint64_t bytes, void *executor, void *stream);
Launch aclnnInplaceZero, aclnnAdd, aclnnSort, aclnnMadeUpLong;

int aclnnInplaceZeroGetWorkspaceSize(void *self, RESULTS);
int aclnnAddGetWorkspaceSize(void *self, void *other, void *alpha, void *out, RESULTS);
/* Its results are the last registers of AArch64, and on the stack of x86-64. */
int aclnnSortGetWorkspaceSize(void *self, bool stable, int64_t axis, bool descending, void *values,
                              void *indices, RESULTS);
/* It has more integers and more floats than either processor has registers, and text on the stack. */
int aclnnMadeUpLongGetWorkspaceSize(void *first, void *absent, double, double, double, double, double, double,
                                    double, double, double, float, char *layout, int64_t, bool, int8_t,
                                    void *array, int32_t, bool, void *second, bool, void *out, RESULTS);

#define CALL(name, ...)                                                           \
  do {                                                                            \
    uint64_t workspace = 0;                                                       \
    void *executor = NULL;                                                        \
    REQUIRE(name##GetWorkspaceSize(__VA_ARGS__, &workspace, &executor) == 0);     \
    REQUIRE(executor != NULL && name(NULL, workspace, executor, NULL) == 0);      \
  } while (0)

static void *vector(void *memory, int64_t size, int dtype) {
  const int64_t stride = 1;
  return aclCreateTensor(&size, 1, dtype, &stride, 0, 2, &size, 1, memory);
}

static void *call_operators(void *unused) {
  const int64_t values[] = {2, 9, 4};
  int64_t alpha = 10;
  void *input = on_device(values, 3), *sums = on_device(values, 3), *places = on_device(values, 3);
  void *x = vector(input, 3, ACL_INT64), *y = vector(sums, 3, ACL_INT64), *z = vector(places, 3, ACL_INT64);

  CALL(aclnnAdd, x, x, aclCreateScalar(&alpha, ACL_INT64), y);
  REQUIRE(element(sums, 0) == 22 && element(sums, 1) == 99 && element(sums, 2) == 44);
  CALL(aclnnSort, x, true, -1, true, y, z);
  REQUIRE(element(sums, 0) == 9 && element(places, 0) == 1 && element(places, 2) == 0);
  CALL(aclnnInplaceZero, y);
  REQUIRE(element(sums, 0) == 0);

  char layout[16] = "BSND";
  CALL(aclnnMadeUpLong, vector(input, 1, ACL_FLOAT), NULL, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0.0f, layout, 0, true, -1,
       aclCreateIntArray(values, 3), 0, false, vector(input, 2, ACL_FLOAT), true, z);
  REQUIRE(element(places, 0) == 0 && element(input, 0) == 2);
  return unused;
}

int main(void) {
  start_device();
  call_operators(NULL);
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, call_operators, NULL) == 0 && pthread_join(thread, NULL) == 0);
  return 0;
}
