// With xla_gpu_command_buffer_unroll_loops, XLA records a call once for each iteration, but keeps
// the commands of only one of them for updates. The others would go on using stale buffers. So only
// a call's first recording in a run becomes a node, and the repeats are captured.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "frame.h"
#include "record_api.h"

namespace jaxfuse {

class Repeats {
 public:
  // Never destroyed: XLA's threads may still record while the process exits.
  static Repeats& Get() {
    static auto* repeats = new Repeats;
    return *repeats;
  }

  // Whether this run has already made a node of the call.
  bool IsRepeatedCreation(const XLA_FFI_CallFrame& frame) {
    const Nodes& nodes = NodesOfThisRun(frame);
    const auto first = nodes.find(frame.attrs.attrs);
    if (first == nodes.end()) return false;
    const std::lock_guard lock(mutex_);
    last_updates_[first->second] = RunOf(frame);
    return true;
  }

  void NoteCreation(const XLA_FFI_CallFrame& frame, const record::Command* node) {
    NodesOfThisRun(frame)[frame.attrs.attrs] = node;
    const std::lock_guard lock(mutex_);
    last_updates_.erase(node);  // of a dead node that had this address
  }

  // Whether XLA hands back the node of the first recording, but means to update a repeat.
  bool IsRepeatedUpdate(const XLA_FFI_CallFrame& frame, const record::Command* node) {
    const std::lock_guard lock(mutex_);
    const auto found = last_updates_.find(node);
    return found != last_updates_.end() &&
           std::exchange(found->second, RunOf(frame)) == RunOf(frame);
  }

 private:
  // By the address of a call's attributes, which all of its frames share.
  using Nodes = std::unordered_map<const void*, const record::Command*>;

  static Nodes& NodesOfThisRun(const XLA_FFI_CallFrame& frame) {
    thread_local int64_t run = 0;
    thread_local Nodes nodes;
    if (std::exchange(run, RunOf(frame)) != RunOf(frame)) nodes.clear();
    return nodes;
  }

  std::mutex mutex_;
  std::unordered_map<const record::Command*, int64_t> last_updates_;  // of nodes that have repeats
};

}  // namespace jaxfuse
