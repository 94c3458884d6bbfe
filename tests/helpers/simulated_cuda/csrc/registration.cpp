// Tells torch that there is a CUDA backend, and gives the dispatcher a kernel for each operator.
#include "simulation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/histc.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace simulation {
namespace {

// The CPU kernels of these operators only change a tensor's metadata, so they serve any device.
const std::set<std::string> kMetadataOperators = {
    "_reshape_alias", "as_strided", "is_set_to", "resize_", "set_",
    "unfold", "view", "view_as_complex", "view_as_real",
};

// These have no CPU kernel of their own. Their generic kernels choose a backend by the tensors' device.
const std::set<std::string> kGenericOperators = {"convolution", "convolution_backward", "copy_"};

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor& self = (stack->end() - op.schema().arguments().size())->toTensor();
  c10::DeviceGuard device(self.device());  // `resize_` allocates on the current device
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

Tensor empty(
    c10::IntArrayRef size,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> pin_memory,
    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, device_allocator(), keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), keys, c10::dtype_or_default(dtype));
}

// The CPU kernel would give the tensor a storage on the CPU.
Tensor& set_empty(Tensor& tensor) {
  return tensor.set_(tensor.new_empty({0}));
}

void record_tensor_stream(Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

// The CPU kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double probability, std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - probability : 1;
  Tensor mask = at::empty_like(input, input.options().dtype(c10::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

// The CPU kernel takes no integers.
Tensor histc(const Tensor& input, int64_t bins, const c10::Scalar& min, const c10::Scalar& max) {
  Tensor counts = at::empty({bins}, input.options().dtype(c10::kDouble));
  return at::histc_out(counts, input.to(c10::kDouble), bins, min, max).to(input.scalar_type());
}

void register_kernels() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("histc", histc);
  library.impl("native_dropout", native_dropout);
  library.impl("record_stream", record_tensor_stream);
  library.impl("set_", set_empty);

  auto& dispatcher = c10::Dispatcher::singleton();
  const std::string prefix = "aten::";
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!name.name.starts_with(prefix) || !op || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    }
    std::string overload = c10::toString(name).substr(prefix.size());
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !kGenericOperators.count(overload)) {
      continue;  // it is made of other operators, or only CUDA has it
    }
    if (kMetadataOperators.count(name.name.substr(prefix.size()))) {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel>());
    } else {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<launch_kernel>());
    }
  }
}

}  // namespace

// This must run after torch has been imported, when all operators exist.
extern "C" const char* simulation_register() {
  return error_of([] {
    c10::SetAllocator(c10::kCUDA, device_allocator());
    register_kernels();
  });
}

}  // namespace simulation

namespace at {

// Torch looks this class up once, by its name, so the library must be loaded before torch is imported.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return hasCUDA();
  }

  bool hasCUDA() const override {
    return simulation::device_count() > 0;
  }

  bool hasPrimaryContext(DeviceIndex) const override {
    return true;
  }

  DeviceIndex deviceCount() const override {
    return simulation::device_count();
  }

  DeviceIndex getCurrentDevice() const override {
    return simulation::current_device();
  }

  DeviceIndex current_device() const override {
    return simulation::current_device();
  }

  bool isPinnedPtr(const void* pointer) const override {
    return simulation::is_pinned(pointer);
  }

  Allocator* getPinnedMemoryAllocator() const override {
    return simulation::pinned_allocator();
  }

  Allocator* getCUDADeviceAllocator() const override {
    return simulation::device_allocator();
  }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return simulation::default_generator(simulation::index_of(Device(kCUDA, device)));
  }

  Generator getNewGenerator(DeviceIndex device) const override {
    return simulation::new_generator(device);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
