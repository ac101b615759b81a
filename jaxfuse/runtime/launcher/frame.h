// What XLA tells a handler about one invocation: its stream, its run and its buffers.
#pragma once

#include <cstdint>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxfuse {

// An error that XLA made, on its way back to XLA.
struct FfiError {
  XLA_FFI_Error* error;
};

inline void CheckFfi(XLA_FFI_Error* error) {
  if (error) throw FfiError{error};
}

inline int64_t RunOf(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_RunId_Get_Args args{XLA_FFI_RunId_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, 0};
  CheckFfi(frame.api->XLA_FFI_RunId_Get(&args));
  return args.run_id;
}

inline void* StreamOf(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  CheckFfi(frame.api->XLA_FFI_Stream_Get(&args));
  return args.stream;
}

// The operands' and then the results'. They last until this thread's next call.
inline std::vector<void*>& PointersOf(const XLA_FFI_CallFrame& frame) {
  thread_local std::vector<void*> pointers;
  pointers.clear();
  for (int64_t i = 0; i < frame.args.size; ++i) {
    pointers.push_back(static_cast<const XLA_FFI_Buffer*>(frame.args.args[i])->data);
  }
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    pointers.push_back(static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[i])->data);
  }
  return pointers;
}

}  // namespace jaxfuse
