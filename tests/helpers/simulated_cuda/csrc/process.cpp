// The mutex, blocking, and the ways in which faults and errors leave the library.
#include "simulation.h"

#include <condition_variable>
#include <cstdio>

// These are declared here so that the build needs no Python headers.
extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);
}

namespace simulation {
namespace {

// Here and in the other files, shared state is never destroyed, since tensors and threads outlive static objects.
auto& state_changed = *new std::condition_variable_any;

}  // namespace

std::recursive_mutex& mutex() {
  static auto& instance = *new std::recursive_mutex;
  return instance;
}

void block_until(const std::function<bool()>& is_ready) {
  std::unique_lock lock(mutex());
  if (is_ready()) {
    return;
  }
  // The thread that ends the wait runs Python.
  void* python_state = nullptr;
  if (PyGILState_Check()) {
    python_state = PyEval_SaveThread();
  }
  state_changed.wait(lock, is_ready);
  lock.unlock();
  if (python_state) {
    PyEval_RestoreThread(python_state);
  }
}

void wake_blocked_threads() {
  state_changed.notify_all();
}

void report_fault(const std::string& message) {
  fprintf(stderr, "Simulated CUDA: %s\n", message.c_str());
  const char* path = getenv("SIMULATED_CUDA_FAULTS");
  if (!path) {
    return;
  }
  if (FILE* file = fopen(path, "a")) {
    fprintf(file, "%s\n", message.c_str());
    fclose(file);
  }
}

const char* error_of(const std::function<void()>& action) {
  static thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.msg();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

extern "C" void simulation_report_fault(const char* message) {
  report_fault(message);
}

}  // namespace simulation
