// The record stage: a kernel becomes a plain node of XLA's CUDA graph, as XLA's own kernels are.
// Without it, XLA captures the execute stage into a child graph, which is slower to run.
#pragma once

#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "call.h"
#include "driver.h"
#include "frame.h"
#include "kernels.h"
#include "record_api.h"
#include "repeats.h"

namespace jaxfuse {

inline std::atomic<int64_t> recorded_launches{0};

// Any other version has another layout, in which even asking for a capture would be a guess.
inline const record::Frame& RecordFrameOf(const XLA_FFI_CallFrame& frame) {
  record::Query query{sizeof(query), nullptr, frame.ctx, record::kExtensionType, nullptr};
  if (frame.api->struct_size > record::kFindExtensionOffset) {
    record::FindExtension* find;
    std::memcpy(&find, reinterpret_cast<const char*>(frame.api) + record::kFindExtensionOffset,
                sizeof(find));
    CheckFfi(find(&query));
  }
  const record::Extension* found = query.found;
  if (!found || found->major_version != record::kMajor || found->minor_version != record::kMinor) {
    throw InvalidCall("JAX's CUDA plugin has another version of the FFI's record stage than "
                      "jaxlib: install the plugin of the same release");
  }
  return *found->frame;
}

// The first argument is the value of all pointers side by side. A kernel that takes them as one
// struct reads all of that, and any other reads its start, so one list serves both.
inline record::Arguments ArgumentsOf(const XLA_FFI_CallFrame& frame) {
  thread_local std::vector<record::Argument> arguments;
  const std::vector<void*>& pointers = PointersOf(frame);
  const auto count = static_cast<int64_t>(pointers.size());
  arguments.assign(1, {pointers.data(), count * int64_t{sizeof(void*)}, record::Passing::kValue});
  for (int64_t i = 1; i < count; ++i) {
    arguments.push_back({pointers[i], 0, record::Passing::kPointer});
  }
  return {arguments.data(), count};
}

// A node can be neither cooperative nor a cluster that needs an opt-in. And XLA loads the module
// anew for it, long after the prepare stage, which is safe only if no other device waits for this.
inline bool CanBeNode(const Call& call, Context context) {
  return !call.barrier_bytes && call.cluster <= kPortableClusterSize &&
         !KernelTable::Get().IsOnOtherDevices(context, call.hash);
}

inline void CreateNode(const record::Frame& graph, const XLA_FFI_CallFrame& frame, const Call& call,
                       const Image& image, bool starts_early) {
  record::Dimensions dimensions{};  // the kernel declares its cluster itself
  for (size_t i = 0; i < call.grid.size(); ++i) {
    dimensions.grid[i] = static_cast<int32_t>(call.grid[i]);
    dimensions.block[i] = static_cast<int32_t>(call.block[i]);
  }
  const record::Arguments arguments = ArgumentsOf(frame);
  // With no dependencies of its own, a node follows all that the call follows.
  CheckFfi(graph.api->create_launch(
      graph.context, std::string(call.name).c_str(), image.bytes.c_str(),
      static_cast<int64_t>(image.bytes.size()),
      image.is_ptx ? record::Format::kPtx : record::Format::kCubin, dimensions, call.shared_bytes,
      starts_early, &arguments, nullptr, 0, &graph.commands[0]));
  *graph.command_count = 1;
  Repeats::Get().NoteCreation(frame, graph.commands[0]);
  ++recorded_launches;
}

// XLA asks for an update whenever a buffer has moved, which can be on every run.
inline void Record(const XLA_FFI_CallFrame& frame) {
  const record::Frame& graph = RecordFrameOf(frame);
  if (graph.action == record::Action::kCreate) {
    const Call call = ReadCall(frame);
    const Driver& driver = Driver::Get();
    const Context context = driver.Enter(static_cast<Stream>(StreamOf(frame)));
    if (CanBeNode(call, context) && !Repeats::Get().IsRepeatedCreation(frame)) {
      Kernel& kernel = KernelTable::Get().Find(context, call.hash);
      kernel.Loaded(driver, call);  // whose errors say more than XLA's would
      return CreateNode(graph, frame, call, kernel.LastingImage(driver, call),
                        kernel.MayStartEarly(driver, call));
    }
  } else if (*graph.command_count && !Repeats::Get().IsRepeatedUpdate(frame, *graph.commands)) {
    const record::Arguments arguments = ArgumentsOf(frame);
    return CheckFfi(graph.api->update_launch(graph.context, graph.commands[0], &arguments));
  }
  *graph.command_count = 0;
  CheckFfi(graph.api->request_stream_capture(graph.context));
}

}  // namespace jaxfuse
