// What CUDA's kernels do that the CPU's do not: they refuse mixed devices, and some make the host wait.
#include "simulation.h"

namespace simulation {
namespace {

bool is_indexing(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::index" || op.schema().name() == "aten::_index_put_impl_";
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

std::optional<Wait> wait_of_copy(const Tensor& target, const Tensor& source, bool non_blocking) {
  if ((target.is_cuda() && source.is_cuda()) || target.numel() == 0) {
    return std::nullopt;
  }
  if (!non_blocking) {
    return Wait::kFlagged;
  }
  const Tensor& on_host = target.is_cuda() ? source : target;
  if (is_pinned(on_host.storage().data())) {
    return std::nullopt;
  }
  TORCH_CHECK(
      !capture_on(current_stream(current_device())),
      "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.");
  if (target.is_cuda()) {
    return std::nullopt;  // the driver stages pageable memory, and returns
  }
  return Wait::kSilent;  // the driver returns only when pageable memory has its values, and torch does not notice
}

// The host has to count the entries of a mask, and to copy an index that is not on the device.
std::optional<Wait> wait_of_indexing(const c10::OperatorHandle& op, const Stack& arguments) {
  std::vector<Tensor> indices = tensors_in(arguments[1]);
  if (op.schema().name() == "aten::_index_put_impl_") {
    const Tensor& value = arguments[2].toTensor();
    bool is_masked_fill = indices.size() == 1 && is_mask(indices[0]) && indices[0].is_cuda() && value.is_cpu() &&
        value.numel() == 1 && !arguments[3].toBool();
    if (is_masked_fill) {
      return std::nullopt;
    }
  }
  for (const Tensor& index : indices) {
    if (is_mask(index) || !index.is_cuda()) {
      return Wait::kFlagged;
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_copy(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::copy_";
}

bool writes_argument(const c10::OperatorHandle& op, size_t position) {
  const c10::Argument& argument = op.schema().arguments()[position];
  if (op.schema().name() == "aten::native_batch_norm" && argument.name().starts_with("running_")) {
    return true;  // its schema does not say so
  }
  return argument.alias_info() && argument.alias_info()->isWrite();
}

int device_of_kernel(const c10::OperatorHandle& op, const Stack& arguments) {
  if (is_copy(op)) {
    const Tensor& source = arguments[1].toTensor();
    return source.is_cuda() ? source.get_device() : arguments[0].toTensor().get_device();
  }
  std::optional<c10::Device> device;
  std::optional<c10::Device> stranger;
  for (size_t position = 0; position < arguments.size(); position++) {
    if (arguments[position].isDevice() && arguments[position].toDevice().is_cuda()) {
      device = c10::Device(c10::kCUDA, index_of(arguments[position].toDevice()));
    }
    for (const Tensor& tensor : tensors_in(arguments[position])) {
      if (tensor.is_cuda() && !device) {
        device = tensor.device();
      }
      bool is_scalar = tensor.dim() == 0 && !writes_argument(op, position);
      bool may_be_on_host = is_scalar || (is_indexing(op) && position == 1);
      if (tensor.device() != device && !(tensor.is_cpu() && may_be_on_host)) {
        stranger = tensor.device();
      }
    }
  }
  if (!device) {
    device = c10::Device(c10::kCUDA, current_device());  // only its generator brought the call here
  }
  TORCH_CHECK(
      !stranger, "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
      *stranger, "! (in ", op.schema().name(), ")");
  return device->index();
}

std::optional<Wait> wait_of_kernel(const c10::OperatorHandle& op, const Stack& arguments) {
  const std::string& name = op.schema().name();
  if (is_copy(op)) {
    return wait_of_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  }
  if (is_indexing(op)) {
    return wait_of_indexing(op, arguments);
  }
  if (name == "aten::repeat_interleave" && !arguments.back().isNone()) {
    return std::nullopt;  // the caller gave the size of the output
  }
  if (name == "aten::_local_scalar_dense" || name == "aten::equal" || op.hasTag(at::Tag::dynamic_output_shape)) {
    return Wait::kFlagged;
  }
  return std::nullopt;
}

}  // namespace simulation
