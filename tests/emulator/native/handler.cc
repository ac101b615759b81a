// A CPU FFI handler that passes its buffers to a Python function. It uses the C API, which
// compiles many times faster than the C++ one.
#include <xla/ffi/api/c_api.h>

// Returns an error message, or null.
using Callback = const char* (*)(int64_t launch, int64_t count, XLA_FFI_Buffer** buffers);

extern "C" {

Callback callback;

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  for (auto* extension = frame->extension_start; extension; extension = extension->next) {
    if (extension->type != XLA_FFI_Extension_Metadata) continue;
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }

  int64_t operands = frame->args.size, count = operands + frame->rets.size;
  XLA_FFI_Buffer* buffers[count];
  for (int64_t i = 0; i < count; ++i) {
    void* buffer = i < operands ? frame->args.args[i] : frame->rets.rets[i - operands];
    buffers[i] = static_cast<XLA_FFI_Buffer*>(buffer);
  }
  auto* launch = static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[0]);
  const char* message = callback(*static_cast<int64_t*>(launch->value), count, buffers);
  if (!message) return nullptr;

  XLA_FFI_Error_Create_Args error = {};
  error.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE;
  error.message = message;
  error.errc = XLA_FFI_Error_Code_INTERNAL;
  return frame->api->XLA_FFI_Error_Create(&error);
}

}  // extern "C"
