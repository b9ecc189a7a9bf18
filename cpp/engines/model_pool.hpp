// A target that recycles its models.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "engines/index_mapping.hpp"
#include "model.hpp"

namespace cutstan {

class PooledTarget : public Target, public std::enable_shared_from_this<PooledTarget> {
 public:
  explicit PooledTarget(IoMapping mapping) : mapping_(std::move(mapping)) {}

  const IoMapping& mapping() const { return mapping_; }
  std::size_t input_size() const final { return mapping_.input_size(); }
  std::size_t output_size() const final { return mapping_.output_size(); }

  // An acquired model keeps its target alive, so it may refer to it.
  std::shared_ptr<Model> borrow() const final {
    std::unique_ptr<Model> model = acquire_idle_model();
    if (!model) model = build_model();
    return {model.release(),
            [self = shared_from_this()](Model* used) { self->release_model(std::unique_ptr<Model>(used)); }};
  }

 protected:
  virtual std::unique_ptr<Model> build_model() const = 0;

  // For the model that the constructor builds. Its construction time estimates that of another model.
  void add_first_model(std::unique_ptr<Model> model) {
    remaining_wait_ = Clock::now() - created_;
    release_model(std::move(model));
  }

 private:
  using Clock = std::chrono::steady_clock;

  void release_model(std::unique_ptr<Model> model) const {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(model));
    returned_.notify_one();
  }

  // Threads share the first model until they have waited for as long as its construction took. So a large program that
  // is quickly sampled is not built once per thread. All models give the same draws.
  std::unique_ptr<Model> acquire_idle_model() const {
    std::unique_lock lock(mutex_);
    if (idle_.empty() && remaining_wait_ > Clock::duration::zero()) {
      const Clock::time_point start_time = Clock::now();
      returned_.wait_for(lock, Clock::duration(remaining_wait_), [&] { return !idle_.empty(); });
      remaining_wait_ -= Clock::now() - start_time;
    }
    if (idle_.empty()) return nullptr;
    std::unique_ptr<Model> model = std::move(idle_.back());
    idle_.pop_back();
    return model;
  }

  IoMapping mapping_;
  const Clock::time_point created_ = Clock::now();
  mutable Clock::duration remaining_wait_{};
  mutable std::mutex mutex_;
  mutable std::condition_variable returned_;
  mutable std::vector<std::unique_ptr<Model>> idle_;
};

}  // namespace cutstan
