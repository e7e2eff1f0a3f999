#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "runner/runner.h"
#include "speculate/proposer.h"

namespace draftline {

// A target and its drafter on one device, shared by all their sessions and schedulers.
// facade/draftline.h loads one. Hold mutex() around anything that touches the device.
class Engine {
 public:
  // `workspace_bytes` is the scratch memory that the back end allocates during the first passes.
  Engine(std::shared_ptr<Backend> backend, Loaded<Target> target, size_t workspace_bytes,
         const Offloaded& offloaded);

  std::mutex& mutex() { return mutex_; }
  const Backend& backend() const { return *backend_; }
  Runner& runner() { return runner_; }
  const ModelShape& shape() const { return runner_.shape(); }

  const Offloaded& offloaded() const { return offloaded_; }

  // Null without one. It must be set before any session exists.
  const std::shared_ptr<Proposer>& drafter() const { return drafter_; }
  void set_drafter(std::shared_ptr<Proposer> drafter) { drafter_ = std::move(drafter); }

  // Why device "auto" did not take the machine's GPU; else empty.
  const std::string& passed_over() const { return passed_over_; }
  void set_passed_over(std::string reason) { passed_over_ = std::move(reason); }

  // These four lock the engine. The first throws unless the model allows a session that long and
  // the free memory could hold it.
  void check_context(int context, bool with_drafter);
  // The bytes that caches may yet take: nine tenths of the free memory that passes do not need.
  size_t spare_memory();
  // The longest context, up to the model's, that those bytes hold.
  int spare_context();
  ExpertReads expert_reads();
  // The most that the caches of one session of `length` tokens take.
  size_t cache_bytes(int length, bool with_drafter) const;

 private:
  // The bytes that caches must leave free.
  size_t reserve() const;

  std::mutex mutex_;
  std::shared_ptr<Backend> backend_;  // before all that it allocated
  Runner runner_;
  std::shared_ptr<Proposer> drafter_;
  size_t workspace_bytes_;
  Offloaded offloaded_;
  std::string passed_over_;
};

}  // namespace draftline
