// The XLA FFI handlers that launch every jaxfuse kernel, one for each stage that XLA runs.
//
// They keep no state in the executable. They use the C interface, where a handler can state the FFI
// version that it needs, whichever jaxlib's headers it is built with.

#include <string>
#include <string_view>

#include "call.h"
#include "driver.h"
#include "execute.h"
#include "frame.h"
#include "kernels.h"
#include "record.h"
#include "registration.h"
#include "xla/ffi/api/c_api.h"

namespace jaxfuse {
namespace {

// The FFI of jaxlib 0.10.2. Only the record stage needs a newer one.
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

// Loading a module waits for its device, under a lock of the whole driver. Once a program runs,
// that device may wait in a collective for another, whose thread needs the lock. So load earlier.
void Prepare(const XLA_FFI_CallFrame& frame) {
  const Attributes attributes(frame.attrs);
  ReadVersion(attributes);  // which a later format needs to hear about first
  const std::string_view hash = ReadHash(attributes);
  const Driver& driver = Driver::Get();
  const Context context = driver.CurrentContext();
  if (!context) return;  // this stage has no stream to take one from
  Kernel& kernel = KernelTable::Get().Find(context, hash);
  if (kernel.IsLoaded()) return;
  try {
    kernel.Loaded(driver, ReadCall(frame));
  } catch (const DoesNotFit&) {
    // No error yet: the call may be in a branch that a probe keeps this GPU out of.
  }
}

XLA_FFI_Error* Report(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code,
                      const std::string& problem) {
  const std::string message = "jaxfuse kernel " + std::string(NameOf(frame)) + ": " + problem;
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* Handle(const XLA_FFI_CallFrame& frame, void (&stage)(const XLA_FFI_CallFrame&)) {
  if (AnswerMetadataQuery(frame)) return nullptr;
  try {
    stage(frame);
    return nullptr;
  } catch (const FfiError& failed) {
    return failed.error;
  } catch (const InvalidCall& error) {
    return Report(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, error.what());
  } catch (const DoesNotFit& error) {
    const std::string remedy = ": build the program again for this GPU, or with JAXFUSE_DISABLE=1";
    return Report(frame, XLA_FFI_Error_Code_INTERNAL, error.what() + remedy);
  } catch (const DriverError& error) {
    return Report(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

XLA_FFI_Error* Registrar(const XLA_FFI_CallFrame& frame, Stages stages, XLA_FFI_Handler* recorder) {
  if (AnswerMetadataQuery(frame)) return RegisterStages(*frame.api, stages, recorder);
  return Report(frame, XLA_FFI_Error_Code_UNIMPLEMENTED, "the registrar launches nothing");
}

}  // namespace
}  // namespace jaxfuse

#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* jaxfuse_prepare(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Handle(*frame, jaxfuse::Prepare);
}

XLA_FFI_Error* jaxfuse_launch(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Handle(*frame, jaxfuse::Execute);
}

XLA_FFI_Error* jaxfuse_record(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Handle(*frame, jaxfuse::Record);
}

// The two registrars.
XLA_FFI_Error* jaxfuse_register(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Registrar(*frame, {nullptr, jaxfuse_prepare, nullptr, jaxfuse_launch}, nullptr);
}

XLA_FFI_Error* jaxfuse_register_with_record(XLA_FFI_CallFrame* frame) {
  return jaxfuse::Registrar(*frame, {nullptr, jaxfuse_prepare, nullptr, jaxfuse_launch},
                            jaxfuse_record);
}

int64_t jaxfuse_loaded_modules() { return jaxfuse::loaded_modules; }
int64_t jaxfuse_recorded_launches() { return jaxfuse::recorded_launches; }

}  // extern "C"
#pragma GCC visibility pop
