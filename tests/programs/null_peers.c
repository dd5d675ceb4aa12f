/* The null HCCL beside another CANN, for which the stand-in stands. */
#include "null_cann.h"

int main(void) {
  void *group, *stream;
  start_device();
  REQUIRE(aclrtCreateStream(&stream) == 0);
  REQUIRE(HcclCommInitRootInfo(3, NULL, 1, &group) == 0);
  const int64_t values[] = {5, 7, 1, 1, 1, 1};
  void *sent = on_device(values, 2), *gathered = on_device(values, 6);

  REQUIRE(HcclAllReduce(sent, sent, 2, HCCL_INT64, HCCL_SUM, group, stream) == 0);
  REQUIRE(standin_calls("aclrtSynchronizeStream") > 0);
  REQUIRE(element(sent, 0) == 15 && element(sent, 1) == 21);

  /* Nothing is written but through ACL, and its errors are passed on. */
  standin_fail("aclrtMemcpyAsync", 507053, 0);
  REQUIRE(HcclAllGather(sent, gathered, 2, HCCL_INT64, group, stream) != 0);
  REQUIRE(element(gathered, 0) == 5);

  REQUIRE(HcclAllGather(sent, gathered, 2, HCCL_INT64, group, stream) == 0);
  REQUIRE(element(gathered, 0) == 15 && element(gathered, 5) == 21);
  REQUIRE(HcclRecv(gathered, 6, HCCL_INT64, 0, group, stream) == 0 && element(gathered, 5) == 0);
  return 0;
}
