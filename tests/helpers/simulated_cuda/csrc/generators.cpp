// Random number generators that behave as CUDA's do, also under capture. The numbers themselves differ from CUDA's.
#include "simulation.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

namespace simulation {
namespace {

constexpr uint64_t kOffsetPerKernel = 4;  // CUDA's offsets are multiples of four

auto& default_generators = *new std::map<int, at::Generator>;

bool capture_state_is_lazy() {
  const char* setting = getenv("SIMULATED_CUDA_LAZY_GENERATOR");
  return setting && std::string(setting) == "1";
}

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(int device)
      : c10::GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  Draw next_draw() {
    uint64_t& next = offset();
    Draw draw{state_, next};
    next += kOffsetPerKernel;
    return draw;
  }

  void set_current_seed(uint64_t seed) override {
    if (capture()) {
      TORCH_CHECK(
          seed == state_->seed,
          "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the same as "
          "the original seed.");
      return;
    }
    *state_ = {seed, 0};
  }

  uint64_t current_seed() const override {
    return state_->seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_->seed;
  }

  void set_offset(uint64_t value) override {
    TORCH_CHECK(!capture(), "Cannot call CUDAGeneratorImpl::set_offset during CUDA graph capture.");
    state_->offset = value;
  }

  uint64_t get_offset() const override {
    TORCH_CHECK(!capture(), "Cannot call CUDAGeneratorImpl::get_offset during CUDA graph capture.");
    return state_->offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    RandomState state{state_->seed, offset()};
    at::TensorBase bytes = at::detail::empty_cpu({int64_t{sizeof(state)}}, c10::kByte);
    memcpy(bytes.mutable_data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    RandomState state;
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(state));
    set_current_seed(state.seed);
    offset() = state.offset;
  }

 private:
  Graph* capture() const {
    return capture_on(current_stream(current_device()));
  }

  // Under capture, the offset counts from the start of the graph, and each replay adds the generator's own.
  uint64_t& offset() const {
    Graph* graph = capture();
    if (!graph) {
      return state_->offset;
    }
    if (!graph->offsets.count(state_) && capture_state_is_lazy()) {
      // Torch 2.14 sets up a graph's copy of the state at its first use, on the default stream, and waits for that.
      wait_for_stream({current_device(), 0}, Wait::kFlagged);
    }
    return graph->offsets[state_];
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    *copy->state_ = *state_;
    return copy;
  }

  std::shared_ptr<RandomState> state_ = std::make_shared<RandomState>();
};

}  // namespace

at::Generator new_generator(int device) {
  return at::make_generator<Generator>(device);
}

const at::Generator& default_generator(int device) {
  Lock lock(mutex());
  return default_generators.at(device);
}

Draw next_draw(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().is_cuda(),
      "Expected a 'cuda' device type for generator but found '", generator.device().type(), "'");
  return generator.get<Generator>()->next_draw();
}

// The CPU's generator uses only 32 bits of its seed, so all bits of both numbers are mixed into those.
at::Generator host_generator(uint64_t seed, uint64_t offset) {
  uint64_t mixed = seed + (offset + 1) * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
  return at::detail::createCPUGenerator(mixed ^ (mixed >> 31));
}

// Python makes the default generators, since only it can give them the objects that torch.cuda lists.
extern "C" void simulation_set_default_generator(int64_t device, c10::GeneratorImpl* generator) {
  Lock lock(mutex());
  default_generators.emplace(device, c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

}  // namespace simulation
