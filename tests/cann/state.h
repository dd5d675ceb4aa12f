// What the stand-in's files share.
#pragma once

#include <atomic>

#include "standin.h"

namespace standin {

constexpr int kDevices = 2;

constexpr int kRepeatedInit = 100002;
constexpr int kBadParameter = 107000;
constexpr int kBadDevice = 107001;
constexpr int kNoContext = 107002;
constexpr int kBadTimestamp = 107006;
constexpr int kStreamCaptured = 107027;
constexpr int kOutOfMemory = 207001;

// The calling thread's device, or -1.
int current_device();

// One function's count of calls, and its injected fault.
struct Probe {
  std::atomic<long> calls{0};
  std::atomic<long> failing_call{-1};
  std::atomic<int> code{0};

  int enter();
};

Probe &probe(const char *function);

}  // namespace standin

// Opens each function: counts the call, and returns or throws an injected fault.
#define STANDIN_ENTER()                                     \
  static standin::Probe &probe = standin::probe(__func__); \
  if (const int fault = probe.enter()) return fault

#define STANDIN_ENTER_ON_DEVICE()                 \
  STANDIN_ENTER();                                \
  const int device = standin::current_device(); \
  if (device < 0) return standin::kNoContext
