// Calls into libtorch_npu.so, without its headers.
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "profile-agent-lib/src/device/bridge.rs.h"

namespace profile_agent {
namespace {

// Puts the calling thread on the rank's device for one call. A thread that has never set a device
// believes itself on device 0, and would start that device if it recorded an event.
class OnDevice {
 public:
  explicit OnDevice(const NpuRuntime &runtime)
      : runtime_(runtime), previous_(as<std::int8_t()>(runtime.current_device)()) {
    if (const int status = as<int(std::int8_t)>(runtime.set_device)(runtime.index)) {
      throw std::runtime_error("SetDevice returned ACL error " + std::to_string(status));
    }
  }

  // MaybeSetDevice only notes a device that has not been started.
  ~OnDevice() {
    try {
      if (previous_ != runtime_.index) as<int(std::int8_t)>(runtime_.maybe_set_device)(previous_);
    } catch (...) {
      // The job's next operator sets its own device, and meets the same fault.
    }
  }

  OnDevice(const OnDevice &) = delete;
  OnDevice &operator=(const OnDevice &) = delete;

  // Waiting or timing inside a graph capture would spoil the job's graph.
  bool is_capturing() const { return runtime_.capture_status && call(runtime_.capture_status) != 0; }

 private:
  const NpuRuntime &runtime_;
  std::int8_t previous_;
};

// Room for any version's NPUEvent.
struct alignas(16) Event {
  std::uint32_t flags;
  unsigned char rest[124];
};

// Room for any version's DeviceStats. Returned by value, so that the compiler places the hidden
// result pointer: on AArch64 it is not the first argument.
struct alignas(16) Stats {
  std::uint64_t words[512];

  // With no way to copy it, the result is always built where it is declared.
  Stats(const Stats &) = delete;

  std::uint64_t at(std::size_t offset) const { return words[offset / 8]; }
};

Stats read_stats(const NpuAllocator &allocator, std::int8_t index) {
  return as<Stats(void *, int)>(allocator.read_stats)(as<void>(allocator.object), index);
}

}  // namespace

bool npu_is_up(const NpuRuntime &runtime) {
  return as<bool(void *)>(runtime.is_initialised)(as<void>(runtime.control));
}

bool npu_synchronize(const NpuRuntime &runtime) {
  if (!npu_is_up(runtime)) return false;
  const OnDevice device(runtime);
  constexpr bool kThrowOnError = true;
  return !device.is_capturing() && as<bool(bool)>(runtime.synchronize)(kThrowOnError);
}

int npu_memory_info(const NpuRuntime &runtime, std::size_t &free, std::size_t &total) {
  const OnDevice device(runtime);
  return acl_memory_info(runtime.memory_info, free, total);
}

Address npu_new_event(Address construct, bool takes_flags) {
  constexpr std::uint32_t kTimeLineAndSync = 9;
  auto event = std::make_unique<Event>();
  if (takes_flags) {
    as<void(void *, unsigned)>(construct)(event.get(), kTimeLineAndSync);
  } else {
    as<void(void *)>(construct)(event.get());
    event->flags = kTimeLineAndSync;
  }
  return reinterpret_cast<Address>(event.release());
}

bool npu_record(const NpuRuntime &runtime, Address record, Address event) {
  const OnDevice device(runtime);
  if (device.is_capturing()) return false;
  as<void(void *)>(record)(as<void>(event));
  return true;
}

float npu_elapsed_ms(const NpuRuntime &runtime, Address elapsed, Address start, Address end) {
  const OnDevice device(runtime);
  return as<float(void *, void *)>(elapsed)(as<void>(start), as<void>(end));
}

void npu_delete_event(const NpuRuntime &runtime, Address destroy, Address event) {
  const std::unique_ptr<Event> owned(as<Event>(event));
  // A runtime that has been finalized has taken its events with it.
  if (!npu_is_up(runtime)) return;
  const OnDevice device(runtime);
  as<void(void *)>(destroy)(owned.get());
}

std::size_t npu_stats_size(const NpuAllocator &allocator, std::int8_t index) {
  constexpr unsigned char kUnwritten = 0xA5;
  alignas(Stats) unsigned char bytes[sizeof(Stats)];
  std::memset(bytes, kUnwritten, sizeof bytes);
  // Keeps the compiler from dropping the fill as a store that construction overwrites.
  void *volatile place = bytes;
  new (place) Stats(read_stats(allocator, index));
  const volatile unsigned char *written = bytes;
  std::size_t size = sizeof bytes;
  while (size > 0 && written[size - 1] == kUnwritten) --size;
  return (size + 7) / 8 * 8;
}

Counters npu_counters(const NpuAllocator &allocator, std::int8_t index) {
  const Stats stats = read_stats(allocator, index);
  // The table of a hash map of plain numbers, for the private pools.
  if (allocator.stats_own_heap) ::operator delete(as<void>(stats.at(576)));
  return {stats.at(384), stats.at(392), stats.at(480), stats.at(488)};
}

void npu_reset_peak(const NpuAllocator &allocator, std::int8_t index) {
  as<void(void *, int)>(allocator.reset_peak)(as<void>(allocator.object), index);
}

}  // namespace profile_agent
