// Asynchronous streams and events.
//
// A stream is the time until which it is busy. Launching moves that time on and returns at once;
// synchronizing sleeps until it. With no worker thread, a loaded machine cannot stretch an operator.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "state.h"

namespace {

using namespace standin;
using Clock = std::chrono::steady_clock;

constexpr uint32_t kTimeLine = 8;

struct Stream {
  int device;
  Clock::time_point busy_until;
};

struct Event {
  uint32_t flags;
  Clock::time_point stamp;
};

long number_from(const char *variable) {
  const char *text = std::getenv(variable);
  return text ? std::atol(text) : 0;
}

std::mutex lock;
// The first of them are the devices' default streams.
auto &streams = *new std::deque<Stream>{{0, {}}, {1, {}}};
// The latest `busy_until` of a device's streams, or the epoch once it is known to have passed.
std::atomic<Clock::time_point> device_busy_until[kDevices];
std::atomic<long> copy_launch_us{0}, copy_device_us{number_from("STANDIN_COPY_US")};
// A faulty runtime, for showing that a self-test can fail.
const bool never_waits = number_from("STANDIN_NEVER_WAIT") != 0;
std::atomic<bool> capturing{false};

// Queues work, and returns when it will have run.
Clock::time_point enqueue(void *handle, long microseconds) {
  const std::lock_guard<std::mutex> guard(lock);
  Stream &stream = handle ? *static_cast<Stream *>(handle) : streams[std::max(current_device(), 0)];
  stream.busy_until = std::max(stream.busy_until, Clock::now()) + std::chrono::microseconds(microseconds);
  device_busy_until[stream.device] = std::max(device_busy_until[stream.device].load(), stream.busy_until);
  return stream.busy_until;
}

}  // namespace

extern "C" {

void standin_launch(void *stream, long microseconds) { enqueue(stream, microseconds); }

void standin_set_copy_time(long launch_us, long device_us) {
  copy_launch_us = launch_us;
  copy_device_us = device_us;
}

void standin_set_capturing(int on) { capturing = on != 0; }

int aclmdlRICaptureGetInfo(void *, int *status, void **) {
  STANDIN_ENTER();
  *status = capturing ? 1 : 0;
  return 0;
}

int aclrtMemcpyAsync(void *to, size_t capacity, const void *from, size_t bytes, int, void *stream) {
  STANDIN_ENTER();
  if (bytes > capacity) return kBadParameter;
  std::this_thread::sleep_for(std::chrono::microseconds(copy_launch_us));
  std::memmove(to, from, bytes);
  enqueue(stream, copy_device_us);
  return 0;
}

int aclrtCreateStream(void **stream) {
  STANDIN_ENTER_ON_DEVICE();
  const std::lock_guard<std::mutex> guard(lock);
  *stream = &streams.emplace_back(Stream{device, {}});
  return 0;
}

int aclrtCreateStreamWithConfig(void **stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }

int aclrtSynchronizeStream(void *stream) {
  STANDIN_ENTER();
  std::this_thread::sleep_until(enqueue(stream, 0));
  return 0;
}

int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t) { return aclrtSynchronizeStream(stream); }

int aclrtSynchronizeDevice() {
  STANDIN_ENTER_ON_DEVICE();
  if (capturing) return kStreamCaptured;
  Clock::time_point until = device_busy_until[device];
  if (until != Clock::time_point{} && !never_waits) {
    std::this_thread::sleep_until(until);
    device_busy_until[device].compare_exchange_strong(until, {});
  }
  return 0;
}

int aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

int aclrtCreateEventWithFlag(void **event, uint32_t flags) {
  STANDIN_ENTER();
  *event = new Event{flags, {}};
  return 0;
}

int aclrtCreateEventExWithFlag(void **event, uint32_t flags) { return aclrtCreateEventWithFlag(event, flags); }

int aclrtDestroyEvent(void *event) {
  STANDIN_ENTER();
  delete static_cast<Event *>(event);
  return 0;
}

int aclrtRecordEvent(void *event, void *stream) {
  STANDIN_ENTER();
  static_cast<Event *>(event)->stamp = enqueue(stream, 0);
  return 0;
}

int aclrtQueryEventStatus(void *event, int *complete) {
  STANDIN_ENTER();
  *complete = static_cast<Event *>(event)->stamp <= Clock::now();
  return 0;
}

int aclrtSynchronizeEvent(void *event) {
  STANDIN_ENTER();
  std::this_thread::sleep_until(static_cast<Event *>(event)->stamp);
  return 0;
}

int aclrtEventElapsedTime(float *milliseconds, void *start, void *end) {
  STANDIN_ENTER();
  const Event &first = *static_cast<Event *>(start), &last = *static_cast<Event *>(end);
  for (const Event &event : {first, last}) {
    const bool reached = event.stamp != Clock::time_point{} && event.stamp <= Clock::now();
    if (!reached || !(event.flags & kTimeLine)) return kBadTimestamp;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(last.stamp - first.stamp).count();
  return 0;
}
}
