// The execute stage: launches a kernel on XLA's stream, which may be capturing a CUDA graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "call.h"
#include "driver.h"
#include "frame.h"
#include "kernels.h"

namespace jaxfuse {

// The driver wants the address of each parameter. With the pointers packed side by side, the
// first address is also that of a struct of them all, so one table serves both kinds of kernel.
inline void** ParametersOf(const XLA_FFI_CallFrame& frame) {
  thread_local std::vector<void*> addresses;
  addresses.clear();
  for (void*& pointer : PointersOf(frame)) addresses.push_back(&pointer);
  return addresses.data();
}

inline std::string Show(const Extent& extent) {
  return std::to_string(extent[0]) + "x" + std::to_string(extent[1]) + "x" +
         std::to_string(extent[2]);
}

inline void CheckLaunch(const Driver& driver, const Call& call, Result launched) {
  if (!launched) return;
  throw DriverError("cannot launch it with grid " + Show(call.grid) + " and block " +
                    Show(call.block) + ": " + driver.Describe(launched));
}

// On the stream, so that a CUDA graph does it again on each replay.
inline void FillLastResult(const Driver& driver, const XLA_FFI_CallFrame& frame, unsigned value,
                           size_t words, Stream stream) {
  const auto address = reinterpret_cast<uintptr_t>(LastResult(frame).data);
  driver.Check(driver.cuMemsetD32Async(address, value, words, stream), "fill its last result");
}

[[noreturn]] inline void RefuseCooperative(const Call& call, std::string_view cause) {
  throw DoesNotFit("its " + std::to_string(Volume(call.grid)) +
                   " blocks wait for each other and must all run at once, but " +
                   std::string(cause));
}

// A block that waits for one that cannot start would wait forever. The driver rules that out for a
// cooperative launch, also beside other streams.
inline void LaunchCooperatively(const Driver& driver, Kernel& kernel,
                                const XLA_FFI_CallFrame& frame, const Call& call, Stream stream) {
  if (auto cause = kernel.Misfit(driver, call); !cause.empty()) RefuseCooperative(call, cause);
  FillLastResult(driver, frame, 0, call.barrier_bytes / 4, stream);
  const Result launched = driver.cuLaunchCooperativeKernel(
      kernel.Loaded(driver, call), call.grid[0], call.grid[1], call.grid[2], call.block[0],
      call.block[1], call.block[2], call.shared_bytes, stream, ParametersOf(frame));
  if (launched == kCooperativeLaunchTooLarge) {
    RefuseCooperative(call, "this process may use only part of the GPU, as under MPS");
  }
  CheckLaunch(driver, call, launched);
}

inline void Launch(const Driver& driver, Kernel& kernel, const XLA_FFI_CallFrame& frame,
                   const Call& call, Stream stream) {
  const Result launched = driver.cuLaunchKernel(
      kernel.Loaded(driver, call), call.grid[0], call.grid[1], call.grid[2], call.block[0],
      call.block[1], call.block[2], call.shared_bytes, stream, ParametersOf(frame), nullptr);
  CheckLaunch(driver, call, launched);
}

// Programmatic dependent launch: the GPU sets the kernel up while the one before it is ending.
// A captured launch is alone in its graph, where it has nothing to overlap with.
inline void LaunchEarly(const Driver& driver, Kernel& kernel, const XLA_FFI_CallFrame& frame,
                        const Call& call, Stream stream) {
  static auto* const is_capturing = driver.Find<Result(Stream, int*)>("cuStreamIsCapturing");
  static auto* const launch =
      driver.Find<Result(const LaunchConfig*, Function, void**, void**)>("cuLaunchKernelEx");
  int is_captured = 0;
  driver.Check(is_capturing(stream, &is_captured), "query the stream");
  if (is_captured) return Launch(driver, kernel, frame, call, stream);
  const LaunchAttribute early{kLaunchProgrammaticSerialization, 1, {}};
  const LaunchConfig config{{call.grid[0], call.grid[1], call.grid[2]},
                            {call.block[0], call.block[1], call.block[2]},
                            call.shared_bytes, stream, &early, 1};
  const Result launched =
      launch(&config, kernel.Loaded(driver, call), ParametersOf(frame), nullptr);
  CheckLaunch(driver, call, launched);
}

inline void Execute(const XLA_FFI_CallFrame& frame) {
  const Call call = ReadCall(frame);
  const auto stream = static_cast<Stream>(StreamOf(frame));
  const Driver& driver = Driver::Get();
  Kernel& kernel = KernelTable::Get().Find(driver.Enter(stream), call.hash);
  if (call.is_probe) {
    FillLastResult(driver, frame, kernel.Misfit(driver, call).empty(), 1, stream);
  } else if (call.barrier_bytes) {
    LaunchCooperatively(driver, kernel, frame, call, stream);
  } else if (kernel.MayStartEarly(driver, call)) {
    LaunchEarly(driver, kernel, frame, call, stream);
  } else {
    Launch(driver, kernel, frame, call, stream);
  }
}

}  // namespace jaxfuse
