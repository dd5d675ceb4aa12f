// Matrices of floats on a counting allocator, which plays the part of a device's memory pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

struct Pool {
  std::uint64_t allocated = 0;
  std::uint64_t peak = 0;
};

inline Pool pool;

template <typename T>
struct PoolAllocator {
  using value_type = T;

  T *allocate(std::size_t count) {
    T *memory = std::allocator<T>().allocate(count);
    pool.allocated += count * sizeof(T);
    pool.peak = std::max(pool.peak, pool.allocated);
    return memory;
  }
  void deallocate(T *memory, std::size_t count) {
    pool.allocated -= count * sizeof(T);
    std::allocator<T>().deallocate(memory, count);
  }
  bool operator==(const PoolAllocator &) const { return true; }
  bool operator!=(const PoolAllocator &) const { return false; }
};

struct Tensor {
  int rows = 0, columns = 0;
  std::vector<float, PoolAllocator<float>> values;

  Tensor() = default;
  Tensor(int rows, int columns) : rows(rows), columns(columns), values(std::size_t(rows) * columns) {}

  float *operator[](int row) { return &values[std::size_t(row) * columns]; }
  const float *operator[](int row) const { return &values[std::size_t(row) * columns]; }
  std::uint64_t bytes() const { return values.size() * sizeof(float); }
};

inline float dot(const float *a, const float *b, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// to += scale * from
inline void add_scaled(float *to, const float *from, float scale, int count) {
  for (int i = 0; i < count; ++i) to[i] += scale * from[i];
}

inline Tensor operator+(Tensor a, const Tensor &b) {
  add_scaled(a[0], b[0], 1, a.rows * a.columns);
  return a;
}
