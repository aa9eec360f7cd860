// Replays a known call without entering Python, which stays the only place that checks, plans and compiles.
//
// A Front sits on top of one of flagpool's Python kernels. It sums up all that the kernel's choice can depend on in a
// key. If the key is new, the call goes on to Python, which may `remember` what it did. replay.py says what each
// exported function takes. This needs ATen's headers only: no Python.h, and no CUDA toolkit.

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#if FLAGPOOL_NAMED_TENSORS
#include <ATen/NamedTensorUtils.h>
#endif

#include <pthread.h>

#include <atomic>
#include <cstring>
#include <mutex>

namespace flagpool {
namespace {

constexpr int kPointers = 5, kOperators = 16;
enum Action { kLaunch, kStepAside, kAsRow };

struct Step {
  void* function;
  int64_t programs, threads, shared, tensors[kPointers], offsets[kPointers];
  std::string parameters;  // as the kernel takes them, with room for its pointers at the start
};

struct Plan {
  int64_t action, tally, returns, reads_winners, scratch_bytes;
  std::vector<int64_t> shape, strides, dtypes;
  std::vector<Step> steps;
  std::string gradient;  // what `flagpool::_gradient` needs, if the result is to have a backward
};

struct Miss {
  const void* front;
  const std::string &name, &key;  // no key, if the call cannot be remembered
};

int (*launch_kernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
int (*stream_of)(int32_t, void**);

// Never destroyed, since other threads may still pool while the process exits.
auto& plans = *new std::unordered_map<std::string, std::shared_ptr<const Plan>>;
auto& libraries = *new std::vector<std::unique_ptr<torch::Library>>;
std::mutex plans_lock;
std::atomic<int64_t> tallies[kOperators];
thread_local const Miss* current_miss;

void add(std::string& key, int64_t number) { key.append(reinterpret_cast<const char*>(&number), sizeof number); }

// False for an argument that no key can describe.
bool add(std::string& key, const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    add(key, tensor.key_set().raw_repr());
    if (!tensor.defined()) return true;
    if (tensor.key_set().has(c10::DispatchKey::Python) || tensor.is_nested() || !tensor.has_storage()) return false;
    add(key, tensor.dim());
    for (int64_t size : tensor.sizes()) add(key, size);
    for (int64_t stride : tensor.strides()) add(key, stride);
    add(key, int64_t{tensor.get_device()} << 16 | static_cast<int>(tensor.scalar_type()) << 8 |
                 reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 << 2 | tensor._fw_grad(0).defined() << 1 |
                 (tensor.requires_grad() && c10::GradMode::is_enabled()));
  } else if (argument.isList()) {
    add(key, argument.toListRef().size());
    for (const c10::IValue& item : argument.toListRef())
      if (!add(key, item)) return false;
  } else if (argument.isString()) {
    key += argument.toStringRef();
  } else if (argument.isInt() || argument.isBool()) {
    add(key, argument.isInt() ? argument.toInt() : argument.toBool());
  } else {
    return argument.isNone();
  }
  return true;
}

// Below the dispatcher, whose `empty` fills the memory in deterministic mode.
at::Tensor empty(const at::Tensor& like, at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) {
  const c10::DispatchKeySet backend(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto* allocator = like.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
  return at::detail::empty_strided_generic(shape, strides, allocator, backend, dtype);
}

// False leaves the call to Python: it hands back one that has no memory for its buffers, and gives a new thread
// the CUDA context without which a launch fails.
bool launch(const Plan& plan, const at::Tensor& src, const at::Tensor* winners, at::Tensor (&results)[2]) {
  c10::DeviceGuard device(src.device());
  const void* bases[kPointers] = {src.const_data_ptr(), nullptr, winners ? winners->const_data_ptr() : nullptr};
  for (size_t i = 0; i < plan.dtypes.size(); ++i) {
    results[i] = empty(src, plan.shape, plan.strides, static_cast<at::ScalarType>(plan.dtypes[i]));
    bases[1 + 2 * i] = results[i].const_data_ptr();
  }
  at::Tensor scratch;
  if (plan.scratch_bytes) {
    try {
      scratch = empty(src, {plan.scratch_bytes}, {1}, at::kByte);
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    bases[4] = scratch.const_data_ptr();
  }
  void* stream = nullptr;
  if (src.is_cuda() && stream_of(src.get_device(), &stream)) return false;
  for (const Step& step : plan.steps) {
    c10::SmallVector<char, 1024> parameters(step.parameters.begin(), step.parameters.end());
    for (int i = 0; i < kPointers; ++i) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(bases[step.tensors[i]]) + step.offsets[i];
      std::memcpy(&parameters[i * sizeof address], &address, sizeof address);
    }
    size_t size = parameters.size();
    void* extra[] = {reinterpret_cast<void*>(1), parameters.data(), reinterpret_cast<void*>(2), &size, nullptr};
    if (launch_kernel(step.function, step.programs, 1, 1, step.threads, 1, 1, step.shared, stream, nullptr, extra))
      return false;
  }
  tallies[plan.tally].fetch_add(1, std::memory_order_relaxed);
  return true;
}

}  // namespace

// The twin of `_Node` in composites.py.
struct PoolBackward : torch::autograd::Function<PoolBackward> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor&, const Plan* plan,
                            const at::Tensor* results) {
    context->set_materialize_grads(false);
    if (results[1].defined()) context->save_for_backward({results[1]});
    context->saved_data["has_offsets"] = results[1].defined();
    context->saved_data["call"] = plan->gradient;
    return results[0];
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("flagpool::_gradient", "");
    if (!gradients[0].defined()) return {{}, {}, {}};
    c10::Stack stack{gradients[0], c10::IValue(), context->saved_data["call"]};
    if (context->saved_data["has_offsets"].toBool()) stack[1] = context->get_saved_variables()[0];
    op.callBoxed(stack);
    return {stack[0].toTensor(), {}, {}};
  }
};

namespace {

bool is_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

struct Front : c10::OperatorKernel {
  Front(const c10::OperatorHandle& op, c10::DispatchKey key, int64_t variant)
      : name(op.schema().name()),
        own_key(key),
        variant(variant),
        is_derivative(c10::isIncludedInAlias(key, c10::DispatchKey::Autograd) && !is_composite(op)),
        python(op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto alive = c10::intrusive_ptr<Front>::reclaim_copy(this);  // a compile can outlast its registration
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
#if FLAGPOOL_NAMED_TENSORS
    for (const c10::IValue& argument : arguments)
      if (argument.isTensor() && argument.toTensor().has_names()) return with_names(op, keys, stack, arguments[0].toTensor());
#endif
    if (is_derivative) return differentiate(op, keys, stack, arguments);
    thread_local std::string key;
    key = name;
    add(key, variant << 1 | at::SavedTensorDefaultHooks::get_hooks(true).has_value());
    add(key, keys.raw_repr());
    const auto others = keys - c10::autograd_dispatch_keyset - c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
    const auto next = others.highestPriorityTypeId();
    bool is_keyed = next == c10::DispatchKey::CUDA || next == c10::DispatchKey::CPU;
    for (const c10::IValue& argument : arguments) is_keyed = is_keyed && add(key, argument);
    std::shared_ptr<const Plan> plan;
    if (is_keyed) {
      std::lock_guard lock(plans_lock);
      if (auto found = plans.find(key); found != plans.end()) plan = found->second;
    }
    if (plan && plan->action == kStepAside) return step_aside(op, keys, stack);
    if (plan && plan->action == kAsRow) return as_row(stack, count);

    at::Tensor results[2];
    if (!plan || !launch(*plan, arguments[0].toTensor(), plan->reads_winners ? &arguments[plan->reads_winners].toTensor() : nullptr, results)) {
      results[0] = results[1] = at::Tensor();
      return call_python(op, keys, stack, is_keyed ? key : "");
    }
    if (!plan->gradient.empty()) results[0] = PoolBackward::apply(arguments[0].toTensor(), plan.get(), &results[0]);
    torch::jit::drop(*stack, count);
    for (int i = 0; i < plan->returns; ++i) stack->emplace_back(std::move(results[i]));
  }

  void call_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, std::string key) {
    const Miss miss{this, name, key};
    struct Restore {
      const Miss* outer;
      ~Restore() { current_miss = outer; }
    } restore{std::exchange(current_miss, &miss)};
    try {
      python.callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {
      if (!std::strstr(error.what_without_backtrace(), "SafeKernelFunction has been invalidated")) throw;
      if (restore.outer && restore.outer->front == this) throw;  // this Front has outlived its kernel
      op.callBoxed(stack);  // another thread has switched flagpool off since this call was dispatched
    }
  }

  // The autograd kernel of a custom operator is Python too. In compiled code it has nothing to record.
  void differentiate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack,
                     c10::ArrayRef<c10::IValue> arguments) {
    for (const c10::IValue& argument : arguments)
      if (c10::GradMode::is_enabled() && argument.isTensor() && argument.toTensor().requires_grad())
        return call_python(op, keys, stack, "");
    at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  void step_aside(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (own_key != c10::DispatchKey::BackendSelect)
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, own_key), stack);
  }

  // max_pool1d is max_pool2d on a single row.
  static void as_row(c10::Stack* stack, size_t count) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::max_pool2d", "");
    c10::IValue* arguments = &*(stack->end() - count);
    arguments[0] = arguments[0].toTensor().unsqueeze(-2);
    for (int i = 1; i <= 4; ++i)  // the kernel, stride, padding and dilation
      if (!arguments[i].toListRef().empty())
        arguments[i] = std::vector<int64_t>{i == 3 ? 0 : 1, arguments[i].toListRef()[0].toInt()};
    op.callBoxed(stack);
    stack->back() = stack->back().toTensor().squeeze(-2);
  }

#if FLAGPOOL_NAMED_TENSORS
  // PyTorch passes no named tensor to a Python kernel.
  void with_names(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, at::Tensor image) {
    if (name.find("aten::") == 0 && is_composite(op)) return step_aside(op, keys, stack);
    {
      at::NoNamesGuard unnamed;
      (*this)(op, keys, stack);
    }
    if (op.schema().returns().size() == 2)
      for (const c10::IValue& result : torch::jit::last(*stack, 2)) at::namedinference::propagate_names(result.toTensor(), image);
  }
#endif

  const std::string name;
  const c10::DispatchKey own_key;
  const int64_t variant;
  const bool is_derivative;
  const c10::SafeKernelFunction python;
};

}  // namespace

extern "C" void use_launcher(void* launcher, void* streams) {
  launch_kernel = reinterpret_cast<decltype(launch_kernel)>(launcher);
  stream_of = reinterpret_cast<decltype(stream_of)>(streams);
  [[maybe_unused]] static const int once =
      pthread_atfork([] { plans_lock.lock(); }, [] { plans_lock.unlock(); }, [] { plans_lock.unlock(); });
}

extern "C" int front(const char* name, const char* key_name, int64_t variant) try {
  const std::string qualified = name;
  const auto key = c10::parseDispatchKey(key_name);
  auto kernel = std::make_unique<Front>(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), key, variant);
  auto& library = libraries.emplace_back(std::make_unique<torch::Library>(
      torch::Library::IMPL, qualified.substr(0, qualified.find(':')), key, __FILE__, __LINE__));
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&quiet);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  return 0;
} catch (const std::exception&) {
  return 1;
}

extern "C" void withdraw() { libraries.clear(); }

extern "C" int missed(const char* name) {
  return current_miss && !current_miss->key.empty() && current_miss->name == name;
}

extern "C" void remember(const char* name, const int64_t* items, const char* bytes, const char* gradient, size_t most) {
  if (!missed(name)) return;
  const auto next = [&] { return *items++; };
  const auto list = [&] {
    const int64_t count = next();
    items += count;
    return std::vector<int64_t>(items - count, items);
  };
  Plan plan{next(), next(), next(), next(), next(), list(), list(), list(), {}, gradient};
  for (int64_t steps = next(); steps > 0; --steps) {
    Step& step = plan.steps.emplace_back(Step{reinterpret_cast<void*>(next()), next(), next(), next(), {}, {}, {}});
    for (int i = 0; i < kPointers; ++i) step.tensors[i] = next(), step.offsets[i] = next();
    step.parameters.assign(bytes, next());
    bytes += step.parameters.size();
  }
  std::lock_guard lock(plans_lock);
  if (plans.size() >= most) plans.clear();
  plans[current_miss->key] = std::make_shared<const Plan>(std::move(plan));
}

extern "C" void forget() {
  std::lock_guard lock(plans_lock);
  plans.clear();
}

extern "C" int64_t take_tally(int index) { return tallies[index].exchange(0); }

}  // namespace flagpool
