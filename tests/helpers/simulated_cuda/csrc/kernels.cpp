// Runs an operator on the device, by calling its CPU kernel with CPU views of the device's memory.
#include "simulation.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

namespace simulation {
namespace {

// A tensor that the kernel writes, and the view through which it does.
struct Written {
  Tensor tensor;
  Tensor view;
};

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) {
    list.set(index, map_tensors(list.get(index), function));
  }
  return list;
}

Tensor tensor_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

c10::DataPtr borrow(const c10::Storage& storage) {
  return c10::DataPtr(storage.mutable_data(), c10::Device(c10::kCPU));
}

Tensor host_view(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  c10::Storage view(c10::Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), c10::GetCPUAllocator(), true);
  return tensor_like(tensor, std::move(view), c10::DispatchKey::CPU);
}

void copy_bytes(const c10::Storage& target, const c10::Storage& source) {
  if (target.data() && source.data()) {
    memcpy(target.mutable_data(), source.data(), std::min(target.nbytes(), source.nbytes()));
  }
}

Tensor device_copy(const Tensor& result) {
  TORCH_CHECK(
      result.layout() == c10::kStrided && !result.is_nested() && !result.is_quantized(),
      "The simulated device has only dense tensors.");
  c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(), device_allocator(), true);
  copy_bytes(storage, result.storage());
  Tensor tensor = tensor_like(result, std::move(storage), c10::DispatchKey::CUDA);
  tensor.unsafeGetTensorImpl()->_set_zero(result._is_zerotensor());
  return tensor;
}

// Translates the arguments for the CPU kernel, and notes which memory they use.
Launch prepare(const c10::OperatorHandle& op, const Stack& arguments, bool capturing, std::vector<Written>& written) {
  Launch launch{op};
  for (size_t position = 0; position < arguments.size(); position++) {
    const c10::IValue& argument = arguments[position];
    bool writes = writes_argument(op, position);
    if (argument.isDevice()) {
      launch.arguments.emplace_back(c10::Device(c10::kCPU));
    } else if (op.schema().arguments()[position].name() == "generator") {
      launch.generator_position = position;
      launch.draw = next_draw(argument.isNone() ? default_generator(current_device()) : argument.toGenerator());
      launch.arguments.emplace_back();
    } else {
      launch.arguments.push_back(map_tensors(argument, [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) {
          // A graph keeps the value of a scalar on the host, but the address of the memory that it copies.
          bool keeps_value = capturing && !is_copy(op) && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
          return keeps_value ? tensor.clone() : tensor;
        }
        add_access(launch.accesses, tensor, writes);
        Tensor view = host_view(tensor);
        if (writes) {
          written.push_back({tensor, view});
        }
        return view;
      }));
    }
  }
  return launch;
}

// The layers above the kernel have seen the call already, and must not see its CPU twin.
c10::DispatchKeySet upper_layers() {
  return c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks;
}

Stack run_on_host(const Launch& launch, uint64_t base_offset) {
  Stack stack = launch.arguments;
  if (launch.draw.state) {
    stack[launch.generator_position] = host_generator(launch.draw.state->seed, base_offset + launch.draw.offset);
  }
  launch.op.callBoxed(stack);
  return stack;
}

// A captured kernel must run for its results to have shapes, but it may not change a tensor from before the capture.
Stack run_without_effect(const Launch& launch, const Graph& graph) {
  std::vector<std::pair<char*, std::string>> saved;
  for (const Access& access : launch.accesses) {
    if (access.writes && access.block->graph != graph.id) {
      char* start = access.block->data + access.begin;
      saved.emplace_back(start, std::string(start, access.end - access.begin));
    }
  }
  Stack results = run_on_host(launch, 0);
  for (const auto& [start, bytes] : saved) {
    memcpy(start, bytes.data(), bytes.size());
  }
  return results;
}

Stack run_in_order(const Launch& launch, const Stack& arguments, StreamKey stream) {
  // A copy between devices runs on the source's stream, and the target's stream waits with it, before and after.
  StreamKey partner = stream;
  if (is_copy(launch.op) && arguments[0].toTensor().is_cuda()) {
    partner = current_stream(arguments[0].toTensor().get_device());
  }
  if (partner != stream) {
    order_after(stream, partner);
  }
  enqueue(launch.op.schema().name().c_str(), launch.accesses, stream);
  if (partner != stream) {
    order_after(partner, stream);
  }
  if (auto wait = wait_of_kernel(launch.op, arguments)) {
    wait_for_stream(stream, *wait);
  }
  await_receives(launch.accesses);
  return run_on_host(launch, 0);
}

// If the kernel has resized an `out=` argument, its view now has other memory or another shape than the tensor.
void follow_resize(const Written& written, Launch& launch) {
  const auto& [tensor, view] = written;
  bool moved = view.storage().data() != tensor.storage().data();
  if (moved) {
    tensor.storage().set_data_ptr_noswap(device_allocator()->allocate(view.storage().nbytes()));
    tensor.storage().set_nbytes(view.storage().nbytes());
    copy_bytes(tensor.storage(), view.storage());
    view.storage().set_data_ptr_noswap(borrow(tensor.storage()));
  }
  if (moved || view.sizes() != tensor.sizes() || view.strides() != tensor.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    add_access(launch.accesses, tensor, true);
  }
}

// Returns the position of the argument that the operator returns as this result, if it returns one.
std::optional<size_t> returned_argument(const c10::FunctionSchema& schema, size_t result) {
  const c10::AliasInfo* alias = schema.returns()[result].alias_info();
  for (size_t position = 0; alias && position < schema.arguments().size(); position++) {
    const c10::AliasInfo* other = schema.arguments()[position].alias_info();
    if (other && *other == *alias) {
      return position;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Tensor> tensors_in(const c10::IValue& value) {
  std::vector<Tensor> tensors;
  if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) {
        tensors.push_back(item.toTensor());
      }
    }
  }
  return tensors;
}

void launch_kernel(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard excluded(upper_layers());
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::DeviceGuard device(c10::Device(c10::kCUDA, device_of_kernel(op, arguments)));
  StreamKey stream = current_stream(current_device());
  Graph* graph = capture_on(stream);

  std::vector<Written> written;
  Launch launch = prepare(op, arguments, graph != nullptr, written);
  Stack results;
  if (graph) {
    check_capture_is_valid(*graph);
    if (auto wait = wait_of_kernel(op, arguments)) {
      wait_for_stream(stream, *wait);  // this raises
    }
    advance(stream);
    results = run_without_effect(launch, *graph);
  } else {
    results = run_in_order(launch, arguments, stream);
  }
  for (const Written& entry : written) {
    follow_resize(entry, launch);
  }

  for (size_t index = 0; index < results.size(); index++) {
    if (auto position = returned_argument(op.schema(), index)) {
      stack->push_back(arguments[*position]);
      continue;
    }
    stack->push_back(map_tensors(results[index], [&](const Tensor& result) {
      Tensor output = device_copy(result);
      if (graph) {
        add_access(launch.accesses, output, true);
        launch.outputs.push_back(host_view(output));
      }
      return output;
    }));
  }
  if (graph) {
    Lock lock(mutex());
    graph->launches.push_back(std::move(launch));
  }
}

void run_again(const Launch& launch) {
  c10::impl::ExcludeDispatchKeyGuard excluded(upper_layers());
  Stack results = run_on_host(launch, launch.draw.state ? launch.draw.state->offset : 0);
  auto output = launch.outputs.begin();
  for (size_t index = 0; index < results.size(); index++) {
    if (returned_argument(launch.op.schema(), index)) {
      continue;
    }
    for (const Tensor& result : tensors_in(results[index])) {
      if (output->numel() > 0) {
        copy_bytes(output->storage(), result.storage());
      }
      output++;
    }
  }
}

}  // namespace simulation
