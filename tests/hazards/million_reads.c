/* A million reads of the counters leave the heap as they found it. */
#include <malloc.h>

#include "hazard.h"

static void steps(pa_module module, int count) {
  int call;
  while (count-- > 0) {
    OK(pa_step_begin());
    for (call = 0; call < 5000; ++call) {
      OK(pa_forward_begin(module));
      OK(pa_forward_end(module));
    }
    OK(pa_step_end());
  }
}

#if !__GLIBC_PREREQ(2, 33)
#define mallinfo2 mallinfo
#endif

static size_t heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

int main(void) {
  pa_module module;
  size_t before;
  long reads;
  start_device();
  OK(pa_init("{\"module_steps\": 1000}"));
  OK(pa_module_register("a", &module));
  steps(module, 2);
  reads = standin_calls("aclrtGetMemInfo");
  before = heap_bytes();
  steps(module, 100);
  REQUIRE(heap_bytes() < before + 65536);
  REQUIRE(standin_calls("aclrtGetMemInfo") >= reads + 1000000);
  OK(pa_shutdown());
  return 0;
}
