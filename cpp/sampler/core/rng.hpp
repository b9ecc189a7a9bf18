// Counter-based random numbers with our own transforms, as <random>'s distributions vary by platform.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace cutstan {

// Marsaglia and Tsang's ziggurat for the normal density: layer i is edge[i] wide and starts at height[i].
struct Ziggurat {
  static constexpr int kLayerCount = 256;
  static constexpr double kTailStart = 3.6541528853610088, kLayerArea = 0.00492867323399;
  std::array<double, kLayerCount + 1> edge{}, height{};

  Ziggurat() {
    edge[1] = kTailStart;
    height[1] = std::exp(-kTailStart * kTailStart / 2);
    edge[0] = kLayerArea / height[1];
    for (int i = 2; i < kLayerCount; ++i) {
      height[i] = height[i - 1] + kLayerArea / edge[i - 1];
      edge[i] = std::sqrt(-2 * std::log(height[i]));
    }
    height[kLayerCount] = 1;
  }
};
inline const Ziggurat kZiggurat;

// Stream `index` of `key`. Its nth value is a hash of (key, index, n), so no stream depends on another's use.
class Rng {
 public:
  Rng(std::uint64_t key, std::uint64_t index) : counter_(mix(key + mix(index + kStride))), salt_(mix(counter_ ^ key)) {}

  std::uint64_t next_bits() { return mix(mix(counter_ += kStride) ^ salt_); }
  double uniform() { return to_unit_interval(next_bits()); }
  double uniform(double low, double high) { return low + (high - low) * uniform(); }
  long uniform_index(long count) { return static_cast<long>(next_bits() % static_cast<std::uint64_t>(count)); }

  double normal() {
    while (true) {
      const std::uint64_t word = next_bits();
      const auto layer = word % Ziggurat::kLayerCount;
      const double x = (2 * to_unit_interval(word) - 1) * kZiggurat.edge[layer];
      if (std::abs(x) < kZiggurat.edge[layer + 1]) return x;
      if (layer == 0) return std::copysign(draw_normal_tail(), x);
      if (uniform(kZiggurat.height[layer], kZiggurat.height[layer + 1]) < std::exp(-x * x / 2)) return x;
    }
  }

  template <class Vector>
  void fill_normal(Vector& values) {
    for (double& value : values) value = normal();
  }

 private:
  static constexpr std::uint64_t kStride = 0x9e3779b97f4a7c15;

  // The SplitMix64 finaliser (Steele, Lea and Flood, 2014).
  static std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  // Strictly between 0 and 1, from the top 52 bits.
  static double to_unit_interval(std::uint64_t word) {
    return (static_cast<double>(static_cast<std::int64_t>(word >> 12)) + 0.5) * 0x1p-52;
  }

  double draw_normal_tail() {
    while (true) {
      const double excess = -std::log(uniform()) / Ziggurat::kTailStart;
      if (-2 * std::log(uniform()) > excess * excess) return Ziggurat::kTailStart + excess;
    }
  }

  std::uint64_t counter_, salt_;
};

}  // namespace cutstan
