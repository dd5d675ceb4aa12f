// A trainer on bare ACL with known times and allocations, written with the scope guards.
// Usage: acl_trainer [callbacks | late-device | FUNCTION CODE SKIP]
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "profile_agent.hpp"
#include "standin.h"

namespace pa = profile_agent;

namespace {

constexpr uint64_t kMib = 1 << 20;
uint64_t allocated = 0, peak = 0;

class Buffer {
 public:
  explicit Buffer(uint64_t bytes) : bytes_(bytes) {
    aclrtMalloc(&memory_, bytes, 0);
    peak = std::max(peak, allocated += bytes);
  }
  ~Buffer() {
    aclrtFree(memory_);
    allocated -= bytes_;
  }

 private:
  uint64_t bytes_;
  void *memory_ = nullptr;
};

// Lets standin_fail reach the callbacks too.
int pass_through_runtime() {
  void *memory = nullptr;
  const int status = aclrtMallocHost(&memory, 1);
  std::free(memory);
  return status;
}

void offer_counters() {
  pa_callbacks callbacks = {};
  callbacks.read_memory = [](void *, pa_memory *memory) {
    memory->allocated_bytes = allocated;
    memory->peak_allocated_bytes = peak;
    return pass_through_runtime();
  };
  callbacks.reset_peak = [](void *) {
    peak = allocated;
    return 0;
  };
  pa_set_callbacks(&callbacks);
}

void *start_device() {
  void *stream = nullptr;
  aclInit(nullptr);
  aclrtSetDevice(1);
  aclrtCreateStream(&stream);
  pa_set_stream(stream);
  return stream;
}

}  // namespace

int main(int count, char **arguments) {
  const std::string mode = count > 1 ? arguments[1] : "";
  if (count == 4) standin_fail(arguments[1], std::atoi(arguments[2]), std::atol(arguments[3]));
  {
    const pa::Session session;
    if (mode == "callbacks" || mode == "aclrtMallocHost") offer_counters();
    const pa::Module slow("slow", PA_KIND_LAYER, 4096), inner("slow.inner"), idle("idle", PA_KIND_TAIL);
    const uint64_t shape[] = {2, 8};
    const pa_tensor tensor = {shape, 2, "bf16"};
    pa_module_shapes(slow, &tensor, 1, &tensor, 1);
    if (mode == "late-device") pa::Step without_device;
    void *stream = start_device();

    for (int i = 0; i < 4; ++i) {
      const pa::Step step;
      const Buffer outside(16 * kMib);
      pa_forward_begin(slow);
      { const Buffer temporary(8 * kMib); }
      {
        const pa::Forward scope(inner);
        const Buffer temporary(2 * kMib);
      }
      const Buffer activation(kMib);
      standin_launch(stream, 40000);
      pa_forward_end(slow);
      { const pa::Forward scope(idle); }
      {
        const pa::Backward scope(slow);
        standin_launch(stream, 20000);
      }
      const pa::Optimizer optimizer;
      standin_launch(stream, 10000);
    }
  }
  std::printf("{\"devices_set\": %u, \"waits\": %ld, \"events_left\": %ld, \"lifetime_calls\": %ld}\n",
              standin_devices_set(), standin_calls("aclrtSynchronizeDevice"),
              standin_calls("aclrtCreateEventWithFlag") - standin_calls("aclrtDestroyEvent"),
              standin_calls("aclInit") + standin_calls("aclrtSetDevice") + standin_calls("aclrtResetDevice") +
                  standin_calls("aclFinalize"));
}
