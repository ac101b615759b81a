// One XLA FFI handler that launches every jaxfuse kernel on XLA's stream.
//
// It has only an execute stage and keeps no state in the executable: XLA runs the prepare and
// initialize stages on every call, even when it replays a CUDA graph. It uses the C interface,
// where it can state the FFI version that it needs, whichever jaxlib's headers it is built with.

#include <string>
#include <vector>

#include "call.h"
#include "driver.h"
#include "kernels.h"
#include "xla/ffi/api/c_api.h"

namespace jaxfuse {
namespace {

// The FFI of jaxlib 0.10.2. Nothing newer is used here.
constexpr int kFfiMajor = 0;
constexpr int kFfiMinor = 3;
static_assert(XLA_FFI_API_MAJOR == kFfiMajor && XLA_FFI_API_MINOR >= kFfiMinor);

// XLA asks a handler about itself by calling it with a metadata extension.
bool AnswerMetadataQuery(const XLA_FFI_CallFrame& frame) {
  auto* extension = frame.extension_start;
  if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, kFfiMajor, kFfiMinor};
  metadata.traits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
  metadata.state_type_id = XLA_FFI_TypeId{0};
  return true;
}

// The driver wants the address of each parameter. With the pointers packed side by side, the
// first address is also that of a struct of them all, so one table serves both kinds of kernel.
void** PackParameters(const XLA_FFI_CallFrame& frame, size_t count) {
  thread_local std::vector<void*> pointers, addresses;
  if (pointers.size() < count) {
    pointers.resize(count);
    addresses.resize(count);
    for (size_t i = 0; i < count; ++i) addresses[i] = &pointers[i];
  }
  void** next = pointers.data();
  for (int64_t i = 0; i < frame.args.size; ++i) {
    *next++ = static_cast<const XLA_FFI_Buffer*>(frame.args.args[i])->data;
  }
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    *next++ = static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[i])->data;
  }
  return addresses.data();
}

// XLA makes the device's context current before it runs a program.
Context ContextOf(const Driver& driver, Stream stream) {
  Context context = nullptr;
  driver.Check(driver.cuCtxGetCurrent(&context), "get the CUDA context");
  if (!context) {
    driver.Check(driver.cuStreamGetCtx(stream, &context), "get the stream's CUDA context");
    driver.Check(driver.cuCtxSetCurrent(context), "enter the stream's CUDA context");
  }
  return context;
}

std::string Show(const Extent& extent) {
  return std::to_string(extent[0]) + "x" + std::to_string(extent[1]) + "x" +
         std::to_string(extent[2]);
}

void CheckLaunch(const Driver& driver, const Call& call, Result launched) {
  if (!launched) return;
  throw DriverError("cannot launch it with grid " + Show(call.grid) + " and block " +
                    Show(call.block) + ": " + driver.Describe(launched));
}

// On the stream, so that a CUDA graph does it again on each replay.
void FillLastResult(const Driver& driver, const XLA_FFI_CallFrame& frame, unsigned value,
                    size_t words, Stream stream) {
  const auto address = reinterpret_cast<uintptr_t>(LastResult(frame).data);
  driver.Check(driver.cuMemsetD32Async(address, value, words, stream), "fill its last result");
}

[[noreturn]] void RefuseCooperative(const Call& call, std::string_view cause) {
  throw DoesNotFit("its " + std::to_string(Volume(call.grid)) +
                   " blocks wait for each other and must all run at once, but " +
                   std::string(cause));
}

// A block that waits for one that cannot start would wait forever. The driver rules that out for a
// cooperative launch, also beside other streams.
void LaunchCooperatively(const Driver& driver, Kernel& kernel, const XLA_FFI_CallFrame& frame,
                         const Call& call, Stream stream) {
  if (auto cause = kernel.Misfit(driver, call); !cause.empty()) RefuseCooperative(call, cause);
  FillLastResult(driver, frame, 0, call.barrier_bytes / 4, stream);
  const Result launched = driver.cuLaunchCooperativeKernel(
      kernel.Prepare(driver, call), call.grid[0], call.grid[1], call.grid[2], call.block[0],
      call.block[1], call.block[2], call.shared_bytes, stream, PackParameters(frame, call.buffers));
  if (launched == kCooperativeLaunchTooLarge) {
    RefuseCooperative(call, "this process may use only part of the GPU, as under MPS");
  }
  CheckLaunch(driver, call, launched);
}

void Launch(const Driver& driver, Kernel& kernel, const XLA_FFI_CallFrame& frame, const Call& call,
            Stream stream) {
  const Result launched = driver.cuLaunchKernel(
      kernel.Prepare(driver, call), call.grid[0], call.grid[1], call.grid[2], call.block[0],
      call.block[1], call.block[2], call.shared_bytes, stream, PackParameters(frame, call.buffers),
      nullptr);
  CheckLaunch(driver, call, launched);
}

void Execute(const XLA_FFI_CallFrame& frame, const Call& call, Stream stream) {
  const Driver& driver = Driver::Get();
  Kernel& kernel = KernelTable::Get().Find(ContextOf(driver, stream), call.hash);
  if (call.is_probe) {
    FillLastResult(driver, frame, kernel.Misfit(driver, call).empty(), 1, stream);
  } else if (call.barrier_bytes) {
    LaunchCooperatively(driver, kernel, frame, call, stream);
  } else {
    Launch(driver, kernel, frame, call, stream);
  }
}

XLA_FFI_Error* Report(const XLA_FFI_CallFrame& frame, std::string_view kernel,
                      XLA_FFI_Error_Code code, const std::string& problem) {
  const std::string message = "jaxfuse kernel " + std::string(kernel) + ": " + problem;
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* Handle(const XLA_FFI_CallFrame& frame) {
  if (AnswerMetadataQuery(frame)) return nullptr;
  std::string_view name = "without a name";
  try {
    name = Attributes(frame.attrs).Bytes("name");
    const Call call = ReadCall(frame);
    XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
    if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&args)) return error;
    Execute(frame, call, static_cast<Stream>(args.stream));
    return nullptr;
  } catch (const InvalidCall& error) {
    return Report(frame, name, XLA_FFI_Error_Code_INVALID_ARGUMENT, error.what());
  } catch (const DoesNotFit& error) {
    const std::string remedy = ": build the program again for this GPU, or with JAXFUSE_DISABLE=1";
    return Report(frame, name, XLA_FFI_Error_Code_INTERNAL, error.what() + remedy);
  } catch (const DriverError& error) {
    return Report(frame, name, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace
}  // namespace jaxfuse

#pragma GCC visibility push(default)
extern "C" XLA_FFI_Error* jaxfuse_launch(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Handle(*frame);
}

extern "C" int64_t jaxfuse_loaded_modules() { return jaxfuse::loaded_modules; }
#pragma GCC visibility pop
