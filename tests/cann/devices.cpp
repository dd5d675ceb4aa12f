// Devices and contexts. As in CANN, a context belongs to the thread that set it.
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace {

using namespace standin;

std::atomic<bool> initialised{false};
std::atomic<unsigned> ever_set{0};
// A context is the address of its device's flag.
std::atomic<bool> alive[kDevices];
thread_local int bound = -1;

}  // namespace

int standin::current_device() { return bound >= 0 && alive[bound] ? bound : -1; }

extern "C" {

unsigned standin_devices_set() { return ever_set; }

int aclInit(const char *) {
  STANDIN_ENTER();
  return initialised.exchange(true) ? kRepeatedInit : 0;
}

int aclFinalize() {
  STANDIN_ENTER();
  for (auto &flag : alive) flag = false;
  return 0;
}

int aclrtGetDeviceCount(uint32_t *count) {
  STANDIN_ENTER();
  *count = kDevices;
  return 0;
}

int aclrtSetDevice(int32_t device) {
  STANDIN_ENTER();
  if (device < 0 || device >= kDevices) return kBadDevice;
  ever_set |= 1u << device;
  alive[device] = true;
  bound = device;
  return 0;
}

int aclrtResetDevice(int32_t device) {
  STANDIN_ENTER();
  if (device < 0 || device >= kDevices) return kBadDevice;
  alive[device] = false;
  return 0;
}

int aclrtGetDevice(int32_t *out) {
  STANDIN_ENTER_ON_DEVICE();
  *out = device;
  return 0;
}

int aclrtGetCurrentContext(void **context) {
  STANDIN_ENTER_ON_DEVICE();
  *context = &alive[device];
  return 0;
}

int aclrtSetCurrentContext(void *context) {
  STANDIN_ENTER();
  for (int device = 0; device < kDevices; ++device) {
    if (context == &alive[device] && alive[device]) {
      bound = device;
      return 0;
    }
  }
  return kNoContext;
}

const char *aclrtGetSocName() { return "Ascend910B1"; }

// From 8.3.RC1 on, torch_npu sets devices lazily.
int aclsysGetCANNVersion(int, char *version) {
  const char *chosen = std::getenv("STANDIN_CANN_VERSION");
  std::strcpy(version, chosen ? chosen : "8.2.RC1");
  return 0;
}
}
