// Stands in for the headers of TBB that Stan Math includes, and runs reduce_sum and map_rect on the calling thread.
// The sampler already keeps every core busy, and TBB's partitions would make a seed's draws vary from run to run.
#pragma once

#include <algorithm>
#include <cstddef>
#include <unordered_map>

#define TBB_INTERFACE_NEW

namespace tbb {

struct split {};
struct simple_partitioner {};

struct task_scheduler_observer {
  void observe(bool) {}
};

struct global_control {
  enum parameter { max_allowed_parallelism };
  global_control(parameter, std::size_t) {}
};

struct task_arena {
  task_arena(int, unsigned) {}
  void initialize() {}
};

namespace this_task_arena {
template <typename Function>
void isolate(const Function& function) {
  function();
}
}  // namespace this_task_arena

template <typename Index>
class blocked_range {
 public:
  blocked_range(Index begin, Index end, std::size_t grainsize = 1) : begin_(begin), end_(end), grainsize_(grainsize) {}
  Index begin() const { return begin_; }
  Index end() const { return end_; }
  std::size_t size() const { return end_ - begin_; }
  std::size_t grainsize() const { return grainsize_; }
  bool empty() const { return end_ <= begin_; }

 private:
  Index begin_, end_;
  std::size_t grainsize_;
};

template <typename Range, typename Body>
void parallel_for(const Range& range, const Body& body) {
  body(range);
}

template <typename Range, typename Body>
void parallel_reduce(const Range& range, Body& body) {
  body(range);
}

// reduce_sum_static promises slices no longer than the grainsize.
template <typename Range, typename Body>
void parallel_deterministic_reduce(const Range& range, Body& body, const simple_partitioner&) {
  for (auto begin = range.begin(); begin < range.end(); begin += range.grainsize()) {
    body(Range(begin, std::min(begin + range.grainsize(), range.end())));
  }
}

// Only profile() uses this, and programs are compiled without their profiles.
template <typename... Parameters>
using concurrent_unordered_map = std::unordered_map<Parameters...>;

}  // namespace tbb
