// XLA's side of the record stage, written against jaxlib's own header for it. It records a call
// with null buffers, updates it to the real ones, and then runs the node or the captured launch.
// In an unrolled loop it does each of these once for every iteration.
#pragma once

#include <cstring>
#include <vector>

#include "xla/ffi/api/record_c_api.h"

struct XLA_FFI_RecordContext {
  bool wants_capture = false;
  XLA_FFI_LaunchDims dims{};
  unsigned shared_bytes = 0;
  std::vector<std::vector<char>> arguments;  // each in a place of its own, as XLA keeps them
};

namespace fake_graph {

thread_local XLA_FFI_Record_Extension extension;
thread_local int64_t run = 0;

XLA_FFI_Error* Update(XLA_FFI_RecordContext* node, const XLA_FFI_Command* command,
                      const XLA_FFI_KernelArgs* args) {
  if (static_cast<const void*>(command) != node) std::abort();
  node->arguments.clear();
  for (const XLA_FFI_KernelArg* arg = args->args; arg < args->args + args->num_args; ++arg) {
    const bool is_value = arg->type == XLA_FFI_KernelArgType_HostValue;
    if (is_value != (arg->size > 0)) std::abort();
    auto* start = static_cast<const char*>(is_value ? arg->arg_address : &arg->arg_address);
    node->arguments.emplace_back(start, start + (is_value ? arg->size : sizeof(void*)));
  }
  return nullptr;
}

XLA_FFI_Error* Create(XLA_FFI_RecordContext* node, const char* name, const void* image, int64_t,
                      XLA_FFI_SourceFormat format, XLA_FFI_LaunchDims dims, uint32_t shared_bytes,
                      int32_t uses_pdl, const XLA_FFI_KernelArgs* args,
                      const XLA_FFI_Command* const*, uint32_t dependencies,
                      const XLA_FFI_Command** created) {
  const bool is_cubin = std::memcmp(image, "\177ELF", 4) == 0;
  if (!*name || dependencies || is_cubin != (format == XLA_FFI_SourceFormat_CUBIN)) std::abort();
  node->dims = dims;
  node->shared_bytes = shared_bytes;
  ++fake_state.nodes;
  fake_state.node_image = reinterpret_cast<intptr_t>(image);
  fake_state.starts_early = uses_pdl;
  *created = reinterpret_cast<const XLA_FFI_Command*>(node);
  return Update(node, *created, args);
}

void Launch(XLA_FFI_RecordContext& node) {
  std::vector<void*> parameters;
  for (auto& argument : node.arguments) parameters.push_back(argument.data());
  FakeFunction function{fake_state.device, node.shared_bytes};
  const auto [grid, block, cluster] = node.dims;
  if (cuLaunchKernel(&function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                     node.shared_bytes, kStream, parameters.data(), nullptr)) {
    std::abort();
  }
}

XLA_FFI_Error* Run(const XLA_FFI_Handler_Bundle& stages, XLA_FFI_CallFrame frame,
                   XLA_FFI_Api& api) {
  XLA_FFI_RecordApi entries{Create, Update};
  entries.request_stream_capture = [](XLA_FFI_RecordContext* node) -> XLA_FFI_Error* {
    return node->wants_capture = true, nullptr;
  };
  api.XLA_FFI_InvokeContext_FindExtension =
      [](XLA_FFI_InvokeContext_FindExtension_Args* args) -> XLA_FFI_Error* {
    const bool is_found = args->extension_type == XLA_FFI_Extension_Record;
    return args->extension = is_found ? &extension.extension_base : nullptr, nullptr;
  };
  api.XLA_FFI_RunId_Get = [](XLA_FFI_RunId_Get_Args* args) -> XLA_FFI_Error* {
    return args->run_id = run, nullptr;
  };
  std::vector<XLA_FFI_RecordContext> nodes(fake_state.iterations);
  const XLA_FFI_Command* commands[16] = {};
  int64_t count = 0;
  XLA_FFI_RecordFrame record{nullptr, &entries, XLA_FFI_RecordAction_Create, commands, &count, 16};
  const XLA_FFI_ExtensionId id{XLA_FFI_Extension_Record, 0, int32_t(fake_state.record_version)};
  extension = {{XLA_FFI_Record_Extension_STRUCT_SIZE, id, nullptr}, &record};

  XLA_FFI_Buffer null{};
  std::vector<void*> nulls(frame.args.size, &null);
  XLA_FFI_CallFrame earlier = frame;
  earlier.args.args = nulls.data();
  // Like XLA, this keeps only the commands of the last iteration that made any.
  std::vector<const XLA_FFI_Command*> kept;
  ++run;
  for (XLA_FFI_RecordContext& node : nodes) {
    record.record_ctx = &node;
    count = 0;
    if (XLA_FFI_Error* error = stages.record(&earlier)) return error;
    if (count != !node.wants_capture) std::abort();
    if (count) kept.assign(commands, commands + count);
  }
  ++run;
  record.action = XLA_FFI_RecordAction_Update;
  for (XLA_FFI_RecordContext& node : nodes) {
    record.record_ctx = &node;
    count = std::copy(kept.begin(), kept.end(), commands) - commands;
    const bool wanted_capture = std::exchange(node.wants_capture, false);
    if (XLA_FFI_Error* error = stages.record(&frame)) return error;
    if (node.wants_capture != wanted_capture || count != !wanted_capture) std::abort();
    if (!wanted_capture) Launch(node);
    if (XLA_FFI_Error* error = wanted_capture ? stages.execute(&frame) : nullptr) return error;
  }
  return nullptr;
}

}  // namespace fake_graph
