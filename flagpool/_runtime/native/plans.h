// The calls that Python has told of, by key, and how to repeat them.

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <mutex>

namespace flagpool {

FLAGPOOL_DECLARATIONS  // from layout.py

namespace {

Shared* shared;
Driver driver;

using Results = at::Tensor[std::extent_v<decltype(Plan::dtypes)>];

// All that Python's choice for a call can depend on, and the tensors that were passed.
struct Call {
  c10::SmallVector<int64_t, 64> numbers;
  c10::SmallVector<const at::Tensor*, 4> tensors;
  bool has_key = true;  // false for an argument that no key can describe

  std::string_view key() const { return {reinterpret_cast<const char*>(numbers.data()), numbers.size_in_bytes()}; }

  void add(int64_t number) { numbers.push_back(number); }

  void add(c10::IntArrayRef list) {
    add(list.size());
    numbers.append(list.begin(), list.end());
  }

  void add(c10::SymIntArrayRef list) { add(C10_AS_INTARRAYREF_SLOW(list)); }

  template <class T>
  void add(const std::optional<T>& argument) {
    add(argument.has_value());
    if (argument) add(*argument);
  }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(-1);
    tensors.push_back(&tensor);
    const bool is_strided = !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_nested() && tensor.has_storage();
    has_key = has_key && is_strided && tensor.storage().nbytes();  // FSDP frees storage, and leaves the tensor
    if (!has_key) return;
    add(tensor.sizes());
    add(tensor.strides());
    const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
    add(int64_t{tensor.get_device()} << 16 | static_cast<int>(tensor.scalar_type()) << 1 | is_aligned);
  }

  void add_boxed(const c10::IValue& argument) {
    if (argument.isTensor()) return add(argument.toTensor());
    if (argument.isInt() || argument.isBool()) return add(std::optional(argument.isInt() ? argument.toInt() : argument.toBool()));
    if (argument.isList()) {
      add(argument.toListRef().size());
      for (const c10::IValue& item : argument.toListRef()) add_boxed(item);
      return;
    }
    add(0);
    has_key = has_key && argument.isNone();
  }
};

// A Plan with copies of all that it points to.
struct Known : Plan {
  Known(const Plan& plan, std::string_view key) : Plan(plan), key(key), own_steps(plan.steps, plan.steps + plan.step_count) {
    for (const Step& step : own_steps) parameters.emplace_back(step.parameters, step.parameter_bytes);
  }

  const std::string key;
  const std::vector<Step> own_steps;
  std::vector<std::string> parameters;
};

// Python decides what is evicted, and names it by its slot.
struct Table {
  std::shared_ptr<const Known> find(std::string_view key) {
    std::lock_guard guard(lock);
    const auto found = by_key.find(key);
    return found == by_key.end() ? nullptr : found->second;
  }

  void add(const Plan& plan, std::string_view key) {
    const auto known = std::make_shared<const Known>(plan, key);
    std::lock_guard guard(lock);
    if (by_key.emplace(known->key, known).second) by_slot[plan.slot].push_back(known);
  }

  void forget(int64_t slot) {
    std::lock_guard guard(lock);
    for (const auto& known : by_slot[slot]) by_key.erase(known->key);
    by_slot[slot].clear();
  }

  std::mutex lock;
  std::unordered_map<std::string_view, std::shared_ptr<const Known>> by_key;
  std::vector<std::shared_ptr<const Known>> by_slot[std::extent_v<decltype(Shared::replays)>];
};

Table& table = *new Table;  // never destroyed, since other threads may still pool while the process exits

// Below the dispatcher, whose `empty` fills the memory in deterministic mode.
at::Tensor empty(const at::Tensor& like, at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) {
  const c10::DispatchKeySet backend(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto* allocator = like.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
  return at::detail::empty_strided_generic(shape, strides, allocator, backend, dtype);
}

bool find_stream(const at::Tensor& tensor, void** stream) {
  return !tensor.is_cuda() || !reinterpret_cast<int (*)(int32_t, void**)>(driver.stream_of)(tensor.get_device(), stream);
}

bool launch(const Step& step, void* parameters, void* stream) {
  using Launch = int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  size_t size = step.parameter_bytes;
  void* extra[] = {reinterpret_cast<void*>(1), parameters, reinterpret_cast<void*>(2), &size, nullptr};
  const auto launch_kernel = reinterpret_cast<Launch*>(driver.launch);
  return !launch_kernel(step.function, step.programs, 1, 1, step.threads, 1, 1, step.shared_bytes, stream, nullptr, extra);
}

// False leaves the call to Python: it hands back one that has no memory for its buffers, and gives a new thread
// the CUDA context without which a launch fails.
bool repeat(const Known& plan, const Call& call, Results& finished) {
  const at::Tensor& first = *call.tensors[0];
  c10::DeviceGuard device(first.device());
  const void* bases[static_cast<int>(Memory::COUNT)] = {};
  for (size_t i = 0; i < call.tensors.size(); ++i) bases[static_cast<int>(Memory::INPUTS) + i] = call.tensors[i]->const_data_ptr();
  Results results;
  for (int i = 0; i < plan.results; ++i) {
    results[i] = empty(first, {plan.shape, size_t(plan.dims)}, {plan.strides, size_t(plan.dims)}, kDtypes[plan.dtypes[i]]);
    bases[static_cast<int>(Memory::RESULTS) + i] = results[i].const_data_ptr();
  }
  at::Tensor scratch;
  if (plan.scratch_bytes) {
    try {
      scratch = empty(first, {plan.scratch_bytes}, {1}, at::kByte);
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    bases[static_cast<int>(Memory::SCRATCH)] = scratch.const_data_ptr();
  }
  void* stream = nullptr;
  if (!find_stream(first, &stream)) return false;
  for (int i = 0; i < plan.step_count; ++i) {
    c10::SmallVector<char, 1024> parameters(plan.parameters[i].begin(), plan.parameters[i].end());
    char* next = parameters.data();
    for (const Pointer& pointer : plan.own_steps[i].pointers) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(bases[pointer.memory]) + pointer.offset;
      next = static_cast<char*>(std::memcpy(next, &address, sizeof address)) + sizeof address;
    }
    if (!launch(plan.own_steps[i], parameters.data(), stream)) return false;
  }
  std::swap(results, finished);
  return true;
}

enum class Outcome { DONE, FOR_STOCK, FOR_PYTHON };

Outcome replay(const Call& call, Results& results) {
  if (!call.has_key || shared->is_watched) return Outcome::FOR_PYTHON;
  const auto known = table.find(call.key());
  if (!known || (known->results && !repeat(*known, call, results))) return Outcome::FOR_PYTHON;
  __atomic_fetch_add(&shared->replays[known->slot], 1, __ATOMIC_RELAXED);
  return known->results ? Outcome::DONE : Outcome::FOR_STOCK;
}

}  // namespace
}  // namespace flagpool
