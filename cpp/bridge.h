// The C++ half of src/device/bridge.rs. Functions and handles arrive as addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>

#include "rust/cxx.h"

namespace rust {
namespace behavior {

// cxx wraps each call in this. Its own version lets through what is not a std::exception.
template <typename Try, typename Fail>
static void trycatch(Try &&attempt, Fail &&fail) noexcept {
  try {
    attempt();
  } catch (const std::exception &exception) {
    fail(exception.what());
  } catch (...) {
    fail("an exception that is not a std::exception");
  }
}

}  // namespace behavior
}  // namespace rust

namespace profile_agent {

using Address = std::size_t;

struct Counters;
struct NpuAllocator;
struct NpuRuntime;

template <typename Signature>
Signature *as(Address address) {
  return reinterpret_cast<Signature *>(address);
}

// int (), int (void *), int (void *, void *) and void *().
int call(Address function);
int call_on(Address function, Address first);
int call_on_pair(Address function, Address first, Address second);
Address call_for_pointer(Address function);

// aclrtGetMemInfo, aclrtCreateEventWithFlag and aclrtEventElapsedTime.
int acl_memory_info(Address function, std::size_t &free, std::size_t &total);
int acl_create_event(Address function, Address &event);
int acl_elapsed(Address function, float &ms, Address start, Address end);

// False before torch_npu has started the runtime, and after it has finalized it.
bool npu_is_up(const NpuRuntime &runtime);
// Drains the task queue and waits for the device. False if that cannot be done now.
bool npu_synchronize(const NpuRuntime &runtime);
int npu_memory_info(const NpuRuntime &runtime, std::size_t &free, std::size_t &total);

// c10_npu::NPUEvent's constructor, record, elapsed_time and destructor.
Address npu_new_event(Address construct, bool takes_flags);
bool npu_record(const NpuRuntime &runtime, Address record, Address event);
float npu_elapsed_ms(const NpuRuntime &runtime, Address elapsed, Address start, Address end);
void npu_delete_event(const NpuRuntime &runtime, Address destroy, Address event);

// How many bytes getDeviceStats writes, which tells its layouts apart.
std::size_t npu_stats_size(const NpuAllocator &allocator, std::int8_t index);
Counters npu_counters(const NpuAllocator &allocator, std::int8_t index);
void npu_reset_peak(const NpuAllocator &allocator, std::int8_t index);

// For each Python method, the first virtual slot that it calls on the object in `variable`, or -1.
void find_slots(Address variable, rust::Slice<const Address> methods, Address argument, rust::Slice<int> slots);

}  // namespace profile_agent
