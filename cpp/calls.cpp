// Calls into ACL and into a trainer's callbacks. Both are C functions with C++ behind them.
#include "bridge.h"

namespace profile_agent {

int call(Address function) { return as<int()>(function)(); }

int call_on(Address function, Address first) { return as<int(void *)>(function)(as<void>(first)); }

int call_on_pair(Address function, Address first, Address second) {
  return as<int(void *, void *)>(function)(as<void>(first), as<void>(second));
}

Address call_for_pointer(Address function) { return reinterpret_cast<Address>(as<void *()>(function)()); }

int acl_memory_info(Address function, std::size_t &free, std::size_t &total) {
  constexpr int kHighBandwidthMemory = 1;
  return as<int(int, std::size_t *, std::size_t *)>(function)(kHighBandwidthMemory, &free, &total);
}

int acl_create_event(Address function, Address &event) {
  constexpr std::uint32_t kTimeLine = 8;
  void *handle = nullptr;
  const int status = as<int(void **, std::uint32_t)>(function)(&handle, kTimeLine);
  event = reinterpret_cast<Address>(handle);
  return status;
}

int acl_elapsed(Address function, float &ms, Address start, Address end) {
  return as<int(float *, void *, void *)>(function)(&ms, as<void>(start), as<void>(end));
}

}  // namespace profile_agent
