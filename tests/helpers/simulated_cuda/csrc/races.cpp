// Finds the two ways in which streams go wrong: a missing wait, and a missing record_stream.
#include "simulation.h"

extern "C" int Py_IsInitialized();

namespace simulation {
namespace {

const char* verb(bool writes) {
  return writes ? "writes" : "reads";
}

void check_access(const char* kernel, const Access& access, StreamKey stream) {
  for (const Use& use : access.block->uses) {
    bool conflicts = (access.writes || use.writes) && use.begin < access.end && access.begin < use.end;
    if (conflicts && !is_ordered(use.stream, use.tick, stream)) {
      std::string message = c10::str(
          "A wait is missing: ", kernel, " on ", describe(stream), " ", verb(access.writes), " memory that ",
          use.kernel, " on ", describe(use.stream), " ", verb(use.writes), ".");
      report_fault(message);  // the caller may swallow the error
      TORCH_CHECK(false, message);
    }
  }
}

void remember(const Use& use, Block& block) {
  // A kernel that is ordered after this use is also ordered after those that are dropped here.
  std::erase_if(block.uses, [&](const Use& old) {
    bool covered = use.begin <= old.begin && old.end <= use.end;
    return covered && (use.writes || (!old.writes && old.stream == use.stream));
  });
  block.uses.push_back(use);
}

}  // namespace

// A strided tensor counts as using every byte from its first element to its last.
void add_access(std::vector<Access>& accesses, const Tensor& tensor, bool writes) {
  auto block = block_of(tensor.storage().data_ptr());
  if (!block || tensor.numel() == 0) {
    return;
  }
  size_t first = tensor.storage_offset();
  size_t last = first;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  accesses.push_back({std::move(block), first * tensor.itemsize(), (last + 1) * tensor.itemsize(), writes});
}

int64_t enqueue(const char* kernel, const std::vector<Access>& accesses, StreamKey stream) {
  Lock lock(mutex());
  for (const Access& access : accesses) {
    check_access(kernel, access, stream);
  }
  int64_t tick = advance(stream);
  for (const Access& access : accesses) {
    remember({access.begin, access.end, access.writes, stream, tick, kernel}, *access.block);
  }
  return tick;
}

void check_free(const Block& block) {
  if (!Py_IsInitialized()) {
    return;  // nothing reuses what is freed while the process ends
  }
  for (const Use& use : block.uses) {
    if (!block.recorded.count(use.stream) && !is_ordered(use.stream, use.tick, block.home)) {
      report_fault(c10::str(
          "A record_stream is missing: ", block.size, " bytes go back to ", describe(block.home), " while ",
          use.kernel, " on ", describe(use.stream), " still ", verb(use.writes), " them."));
      return;
    }
  }
}

}  // namespace simulation
