// Device memory: host memory, counted for each device against a capacity.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "state.h"

namespace {

using namespace standin;

constexpr size_t kCapacity = size_t{1} << 30;
constexpr int kHighBandwidthMemory = 1;

struct Block {
  int device;
  size_t bytes;
};

std::mutex lock;
std::atomic<size_t> used[kDevices];
auto &blocks = *new std::map<void *, Block>;
auto &address_ranges = *new std::map<void *, size_t>;

int allocate(void **out, int device, size_t bytes, size_t host_bytes) {
  const std::lock_guard<std::mutex> guard(lock);
  if (bytes > kCapacity - used[device] || posix_memalign(out, 512, host_bytes) != 0) return kOutOfMemory;
  used[device] += bytes;
  blocks[*out] = {device, bytes};
  return 0;
}

int release(void *memory) {
  const std::lock_guard<std::mutex> guard(lock);
  const auto block = blocks.find(memory);
  if (block == blocks.end()) return kBadParameter;
  used[block->second.device] -= block->second.bytes;
  blocks.erase(block);
  std::free(memory);
  return 0;
}

}  // namespace

extern "C" {

int aclrtMalloc(void **memory, size_t bytes, int) {
  STANDIN_ENTER_ON_DEVICE();
  return allocate(memory, device, bytes, bytes);
}

int aclrtMallocAlign32(void **memory, size_t bytes, int policy) { return aclrtMalloc(memory, bytes, policy); }

int aclrtFree(void *memory) {
  STANDIN_ENTER();
  return release(memory);
}

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total_bytes) {
  STANDIN_ENTER_ON_DEVICE();
  // This chip has no DDR memory, so asking for the wrong kind shows.
  *total_bytes = kind == kHighBandwidthMemory ? kCapacity : 0;
  *free_bytes = kind == kHighBandwidthMemory ? kCapacity - used[device] : 0;
  return 0;
}

int aclrtMallocHost(void **memory, size_t bytes) {
  STANDIN_ENTER();
  *memory = std::malloc(bytes);
  return *memory ? 0 : kOutOfMemory;
}

int aclrtFreeHost(void *memory) {
  std::free(memory);
  return 0;
}

int aclrtMemcpy(void *to, size_t capacity, const void *from, size_t bytes, int) {
  STANDIN_ENTER();
  if (bytes > capacity) return kBadParameter;
  std::memmove(to, from, bytes);
  return 0;
}

int aclrtMemsetAsync(void *memory, size_t capacity, int32_t value, size_t bytes, void *) {
  STANDIN_ENTER();
  if (bytes > capacity) return kBadParameter;
  std::memset(memory, value, bytes);
  return 0;
}

// Expandable segments. A reserved range is usable from the start, so a physical block only counts.

int aclrtReserveMemAddress(void **range, size_t bytes, size_t, void *, uint64_t) {
  STANDIN_ENTER();
  *range = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*range == MAP_FAILED) return kOutOfMemory;
  const std::lock_guard<std::mutex> guard(lock);
  address_ranges[*range] = bytes;
  return 0;
}

int aclrtReleaseMemAddress(void *range) {
  STANDIN_ENTER();
  const std::lock_guard<std::mutex> guard(lock);
  const auto found = address_ranges.extract(range);
  return found && munmap(range, found.mapped()) == 0 ? 0 : kBadParameter;
}

int aclrtMallocPhysical(void **handle, size_t bytes, const void *, uint64_t) {
  STANDIN_ENTER_ON_DEVICE();
  return allocate(handle, device, bytes, 1);
}

int aclrtFreePhysical(void *handle) {
  STANDIN_ENTER();
  return release(handle);
}
}
