// The calls that Python has told of, by key, and how to repeat them.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <mutex>

#include "tapes.h"

namespace flagpool {

namespace {

Shared* shared;
Driver driver;

constexpr int64_t kPatterns = -2;  // ends the key of a kind's patterns

using Results = at::Tensor[std::extent_v<decltype(Plan::dtypes)>];

struct Numbers : c10::SmallVector<int64_t, 64> {
  void add(c10::IntArrayRef list) { push_back(list.size()), append(list.begin(), list.end()); }
  std::string_view view() const { return {reinterpret_cast<const char*>(data()), size_in_bytes()}; }
};

int64_t type_of(const at::Tensor& tensor) { return int64_t{tensor.get_device()} << 16 | static_cast<int>(tensor.scalar_type()) << 1; }

struct Call {
  Numbers options;
  c10::SmallVector<const at::Tensor*, 4> tensors;
  int64_t dims = 0;  // that a pool reduces
  bool has_key = true;  // false for an argument that no key can describe

  // All that Python's choice for the call can depend on.
  Numbers key() const {
    Numbers key = options;
    for (const at::Tensor* tensor : tensors) {
      key.add(tensor->sizes()), key.add(tensor->strides());
      key.push_back(type_of(*tensor) | is_aligned(*tensor));
    }
    return key;
  }

  // The same without its sizes, as `kind_of` in `history.py`.
  Numbers kind() const {
    Numbers kind = options;
    for (const at::Tensor* tensor : tensors) {
      const int64_t channels = dims && tensor->dim() > dims ? tensor->size(-dims - 1) : 0;
      kind.append({-1, tensor->dim(), channels, type_of(*tensor), static_cast<int64_t>(tensor->suggest_memory_format())});
    }
    return kind;
  }

  void add(int64_t number) { options.push_back(number); }
  void add(c10::IntArrayRef list) { options.add(list); }
  void add(c10::SymIntArrayRef list) { add(C10_AS_INTARRAYREF_SLOW(list)); }

  template <class T>
  void add(const std::optional<T>& argument) {
    add(argument.has_value());
    if (argument) add(*argument);
  }

  void add(const at::Tensor& tensor) {
    add(tensor.defined());
    if (!tensor.defined()) return;
    tensors.push_back(&tensor);
    const bool is_strided = !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_nested() && tensor.has_storage();
    has_key = has_key && is_strided && tensor.storage().nbytes();  // FSDP frees storage, and leaves the tensor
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
  Known(const Plan* plans, int64_t count, std::string_view key)
      : Plan(*plans),
        key(key),
        own_steps(steps, steps + step_count),
        own_lines(lines, lines + line_count),
        own_registers(registers, registers + register_count),
        next(count > 1 ? std::make_unique<const Known>(plans + 1, count - 1, key) : nullptr) {
    for (const Step& step : own_steps) parameters.emplace_back(step.parameters, step.parameter_bytes);
  }

  const std::string key;
  const std::vector<Step> own_steps;
  const std::vector<Line> own_lines;
  const Registers own_registers;
  const std::unique_ptr<const Known> next;  // of the patterns of a kind
  std::vector<std::string> parameters;
};

// Python decides what is evicted, and names it by its slot.
struct Table {
  std::shared_ptr<const Known> find(std::string_view key) {
    std::lock_guard guard(lock);
    const auto found = by_key.find(key);
    return found == by_key.end() ? nullptr : found->second;
  }

  void add(std::shared_ptr<const Known> known) {
    std::lock_guard guard(lock);
    if (const auto old = by_key.extract(known->key)) {
      auto& others = by_slot[old.mapped()->slot];
      others.erase(std::find(others.begin(), others.end(), old.mapped()));
    }
    by_key.emplace(known->key, known);
    by_slot[known->slot].push_back(known);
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

// As CUDA's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
constexpr int kProgrammaticStreamSerialization = 6;

bool launch(const Step& step, unsigned programs, void* parameters, void* stream) {
  size_t size = step.parameter_bytes;
  void* extra[] = {reinterpret_cast<void*>(1), parameters, reinterpret_cast<void*>(2), &size, nullptr};
  LaunchAttribute early{kProgrammaticStreamSerialization, {1}};
  const unsigned threads = step.threads, shared_bytes = step.shared_bytes;
  const LaunchConfig config{{programs, 1, 1}, {threads, 1, 1}, shared_bytes, stream, &early, step.starts_early != 0};
  return !reinterpret_cast<int (*)(const LaunchConfig*, void*, void**, void**)>(driver.launch)(&config, step.function, nullptr, extra);
}

// False leaves the call to Python: it hands back one that has no memory for its buffers, and gives a new thread
// the CUDA context without which a launch fails.
bool repeat(const Known& plan, const Call& call, const Registers& registers, Results& finished) {
  const auto value = [&](int64_t number) { return registers.empty() ? number : registers[number]; };
  const at::Tensor& first = *call.tensors[0];
  c10::DeviceGuard device(first.device());
  const void* bases[static_cast<int>(Memory::COUNT)] = {};
  for (size_t i = 0; i < call.tensors.size(); ++i) bases[static_cast<int>(Memory::INPUTS) + i] = call.tensors[i]->const_data_ptr();
  at::DimVector shape, strides;
  for (int i = 0; i < plan.dims; ++i) shape.push_back(value(plan.shape[i])), strides.push_back(value(plan.strides[i]));
  Results results;
  for (int i = 0; i < plan.results; ++i) {
    results[i] = empty(first, shape, strides, kDtypes[plan.dtypes[i]]);
    bases[static_cast<int>(Memory::RESULTS) + i] = results[i].const_data_ptr();
  }
  at::Tensor scratch;
  if (value(plan.scratch_bytes)) {
    try {
      scratch = empty(first, {value(plan.scratch_bytes)}, {1}, at::kByte);
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    bases[static_cast<int>(Memory::SCRATCH)] = scratch.const_data_ptr();
  }
  void* stream = nullptr;
  if (!find_stream(first, &stream)) return false;
  for (int i = 0; i < plan.step_count; ++i) {
    c10::SmallVector<char, 1024> parameters(plan.parameters[i].begin(), plan.parameters[i].end());
    const Step& step = plan.own_steps[i];
    char* next = parameters.data();
    for (const Pointer& pointer : step.pointers) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(bases[pointer.memory]) + value(pointer.offset);
      next = static_cast<char*>(std::memcpy(next, &address, sizeof address)) + sizeof address;
    }
    for (int j = 0; j < step.scalars && !registers.empty(); ++j, next += step.scalar_bytes) {
      int64_t number = 0;  // CUDA's hosts are all little-endian
      std::memcpy(&number, next, step.scalar_bytes);
      std::memcpy(next, &registers[number], step.scalar_bytes);
    }
    if (!launch(step, value(step.programs), parameters.data(), stream)) return false;
  }
  std::swap(results, finished);
  return true;
}

constexpr int64_t operator+(Recurrence constant) { return static_cast<int64_t>(constant); }

// These two are as in `history.py`.
uint64_t tag_of(const Call& call, uint64_t tag) {
  for (const at::Tensor* tensor : call.tensors)
    for (const int64_t size : tensor->sizes()) tag = (tag + size) * +Recurrence::MULTIPLIER & INT64_MAX;
  return tag;
}

// Threads may race here, and at worst miscount.
bool has_recurred(const Call& call, const Known& kind, int64_t cells) {
  const uint64_t tag = tag_of(call, kind.slot);
  Sighting& seen = shared->sightings[(tag >> 32) % std::size(shared->sightings)];
  const bool is_same = seen.tag == tag;
  const int64_t streak = 1 + seen.streak * (is_same && shared->sighted - seen.at <= +Recurrence::GAP);
  const int64_t credit = 1 + seen.credit * is_same + +Recurrence::CREDIT / +Recurrence::STREAK * cells / kind.most_cells;
  if (streak >= +Recurrence::STREAK || credit >= +Recurrence::CREDIT) return true;
  seen = {static_cast<int64_t>(tag), ++shared->sighted, streak, credit};
  return false;
}

bool was_planned_early(const Call& call) {
  const int64_t* first = shared->early;
  const int64_t* last = first + std::min<int64_t>(shared->early_count, std::size(shared->early));
  return std::find(first, last, static_cast<int64_t>(tag_of(call, 0))) != last;
}

bool is_capturing(const at::Tensor& tensor) {
  void* stream = nullptr;
  int status = 0;
  if (!tensor.is_cuda()) return false;
  return !find_stream(tensor, &stream) || reinterpret_cast<int (*)(void*, int*)>(driver.is_capturing)(stream, &status) || status;
}

enum class Outcome { DONE, FOR_STOCK, FOR_PYTHON };

Outcome counted(const Known& known, const Call& call, const Registers& registers, Results& results) {
  if (known.results && !repeat(known, call, registers, results)) return Outcome::FOR_PYTHON;
  __atomic_fetch_add(&shared->replays[known.slot], 1, __ATOMIC_RELAXED);
  return known.results ? Outcome::DONE : Outcome::FOR_STOCK;
}

// As `_new_entry` in `policy.py`: by a pattern of its kind, or else by stock.
Outcome replay_a_new_size(const Call& call, Results& results) {
  Numbers key = call.kind();
  const auto kind = table.find(key.view());
  key.push_back(kPatterns);
  const auto patterns = table.find(key.view());
  if (!(kind || patterns) || was_planned_early(call)) return Outcome::FOR_PYTHON;
  if (at::globalContext().deterministicAlgorithms() || is_capturing(*call.tensors[0])) return Outcome::FOR_PYTHON;
  for (const Known* pattern = patterns.get(); pattern; pattern = pattern->next.get()) {
    Registers registers = pattern->own_registers;
    const Played played = play(pattern->own_lines, call.tensors, registers);
    if (played != Played::OTHER_BRANCH) return played == Played::WHOLE ? counted(*pattern, call, registers, results) : Outcome::FOR_PYTHON;
  }
  int64_t cells = 0;
  for (const at::Tensor* tensor : call.tensors) cells = std::max(cells, tensor->numel());
  const bool stays = kind && cells <= kind->most_cells && !has_recurred(call, *kind, cells);
  return stays ? counted(*kind, call, {}, results) : Outcome::FOR_PYTHON;
}

Outcome replay(const Call& call, Results& results) {
  if (!call.has_key || shared->is_watched) return Outcome::FOR_PYTHON;
  const auto known = table.find(call.key().view());
  return known ? counted(*known, call, {}, results) : replay_a_new_size(call, results);
}

}  // namespace
}  // namespace flagpool
