// A front stands on top of one of flagpool's Python kernels, which stay the only place that checks, plans and compiles.
//
// With the switch off it calls the kernel beneath both. Otherwise it looks the call up, and repeats it. A new call goes
// on to Python, which may `remember` what it did. This needs ATen's headers only: no Python.h, and no CUDA toolkit.

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#if FLAGPOOL_NAMED_TENSORS
#include <ATen/NamedTensorUtils.h>
#endif
#include <pthread.h>

#include "plans.h"
#include "nodes.h"

namespace flagpool {
namespace {

// Sets a thread's variable for the length of a block.
template <class T>
struct Scoped {
  Scoped(T*& variable, T* value) : variable(variable), outer(std::exchange(variable, value)) {}
  ~Scoped() { variable = outer; }
  T *&variable, *outer;
};

// From a front to Python.
struct Miss {
  const std::string& name;
  const Call& call;
  Form form;
};

// From the front of a max pool's composite to that of its leaf, through ATen's own autograd kernel, and back.
struct Request {
  Form form;
  at::Tensor input;
  bool has_offsets = false;
};

thread_local Miss* miss;
thread_local Request* request;
thread_local at::Tensor* served_mean;

c10::OperatorHandle find(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size()));
}

bool has_names(const at::Tensor* tensor) {
#if FLAGPOOL_NAMED_TENSORS
  return tensor->has_names();
#endif
  return false;
}

// Subclasses, modes, transforms, other layouts and lazy signs each leave a key of their own in the set.
bool is_plain(c10::DispatchKeySet keys, const at::Tensor& tensor, c10::DispatchKey backend) {
  const auto others = keys - c10::autograd_dispatch_keyset - c10::default_included_set;
  return others.highestPriorityTypeId() == backend && !tensor._fw_grad(0).defined() && !has_names(&tensor);
}

// Grad mode can be on where autograd is left out: in inference mode, and inside a custom operator.
bool needs_a_backward(c10::DispatchKeySet keys, const at::Tensor& tensor) {
  return keys.has_any(c10::autograd_dispatch_keyset) && tensor.requires_grad() && c10::GradMode::is_enabled();
}

struct Front : c10::OperatorKernel {
  explicit Front(const Site& site)
      : name(site.name),
        op(find(name)),
        key(c10::parseDispatchKey(site.key)),
        backend(c10::parseDispatchKey(site.backend)),
        job(static_cast<Job>(site.job)),
        families(site.families),
        beneath(static_cast<c10::SafeKernelFunction*>(site.beneath)),
        python(op.getComputedKernelForDispatchKey(key)) {}

  // At exit, torch unregisters Python's kernels.
  bool is_on() const { return (shared->families & families) && python.token_->isValid(); }

  Call start_call(Form form) const {
    Call call;
    call.add(reinterpret_cast<intptr_t>(op.operatorDef_));
    call.add(static_cast<int>(form) << 1 | shared->keeps_layout);
    return call;
  }

  const std::string name;
  const c10::OperatorHandle op;
  const c10::DispatchKey key, backend;
  const Job job;
  const int64_t families;
  const std::unique_ptr<c10::SafeKernelFunction> beneath;
  const c10::SafeKernelFunction python;
};

// Whether no other library has put its kernel on top of a leaf's front.
bool is_ours(const c10::OperatorHandle& op, const at::Tensor& tensor) {
  const c10::DispatchKeySet backend(tensor.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  const auto* front = dynamic_cast<const Front*>(op.operatorDef_->op.lookup(backend).boxed_kernel_func_.getFunctor());
  return front && front->python.token_->isValid();
}

template <class Signature>
struct AtenFront;

// Unboxed, so that it costs a call that it passes on next to nothing.
template <class Result, class... Rest>
struct AtenFront<Result(const at::Tensor&, Rest...)> final : Front {
  using Front::Front;
  using Pair = std::tuple<at::Tensor, at::Tensor>;
  static constexpr bool is_single = std::is_same_v<Result, at::Tensor>, is_pair = std::is_same_v<Result, Pair>;
  static constexpr bool is_mean = (std::is_same_v<Rest, std::optional<at::ScalarType>> || ...);

  Result operator()(c10::DispatchKeySet keys, const at::Tensor& first, Rest... rest) {
    if constexpr (is_mean) {
      return served_mean ? *std::exchange(served_mean, nullptr) : stock(keys, first, rest...);
    } else {
      if constexpr (is_single)
        if (job == Job::MAX_BACKWARD && has_offsets(rest...)) return pool(Form::OFFSETS, keys, first, rest...);
      if (!is_on()) return stock(keys, first, rest...);
      if constexpr (is_single) {
        if (job == Job::MAX_COMPOSITE) return max_composite(keys, first, rest...);
        if constexpr (std::is_same_v<std::tuple<Rest...>, std::tuple<c10::SymIntArrayRef>>)
          if (job == Job::MEAN_COMPOSITE) return mean_composite(keys, first, rest...);
      }
      if constexpr (is_pair)
        if (request) return requested(keys, first, rest...);
      if constexpr (is_single || is_pair) return pool(Form::ATEN, keys, first, rest...);
      return call(python, keys, first, rest...);  // it writes into given tensors
    }
  }

  Result call(const c10::SafeKernelFunction& kernel, c10::DispatchKeySet keys, const at::Tensor& first, Rest... rest) const {
    return kernel.kernel_.call<Result, const at::Tensor&, Rest...>(op, keys, first, rest...);
  }

  Result stock(c10::DispatchKeySet keys, const at::Tensor& first, Rest... rest) const {
    if (!beneath) return typed.redispatch(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), first, rest...);
    // If that was another library's and has gone, Python finds the next.
    return call(beneath->token_->isValid() || !python.token_->isValid() ? *beneath : python, keys, first, rest...);
  }

  Result pool(Form form, c10::DispatchKeySet keys, const at::Tensor& first, Rest... rest) {
    Call made = start_call(form);
    made.add(first), (made.add(rest), ...);
#if FLAGPOOL_NAMED_TENSORS
    if (std::any_of(made.tensors.begin(), made.tensors.end(), has_names)) {  // PyTorch passes no named tensor to a Python kernel
      Result result = (at::NoNamesGuard(), pool(form, keys, first, rest...));
      if constexpr (is_pair) std::apply([&](auto&... each) { (at::namedinference::propagate_names(each, first), ...); }, result);
      return result;
    }
#endif
    if (Results results; replay(made, results)) {
      if constexpr (is_pair) return {results[0], results[form != Form::VALUES]};  // the composite drops the second
      else return std::move(results[0]);
    }
    Miss current{name, made, form};
    Scoped scope(miss, &current);
    return call(python, keys, first, rest...);
  }

  static bool has_offsets(Rest... rest) {
    const auto& last = std::get<sizeof...(Rest) - 1>(std::tie(rest...));
    if constexpr (std::is_same_v<decltype(last), const at::Tensor&>) return last.scalar_type() != at::kLong && is_in_a_max_backward();
    return false;
  }

  // ATen's composite runs as ever, and ATen makes the node. But the leaf is told that nobody has asked for indices.
  Result max_composite(c10::DispatchKeySet keys, const at::Tensor& image, Rest... rest) {
    static const auto planar = find("aten::max_pool2d_with_indices"), solid = find("aten::max_pool3d_with_indices");
    const bool trains = needs_a_backward(keys, image);
    // A checkpoint may recompute on the other side of the switch, so under hooks we save just what stock saves.
    if (!is_plain(keys, image, backend) || (trains && at::SavedTensorDefaultHooks::get_hooks(true)) ||
        !is_ours(name == "aten::max_pool3d" ? solid : planar, image))
      return stock(keys, image, rest...);
    Request current{trains ? Form::OFFSETS : Form::VALUES};
    Scoped scope(request, &current);
    Result result = stock(keys, image, rest...);
    if (trains && current.input.defined()) hook(result, current.input, current.has_offsets);
    return result;
  }

  Result requested(c10::DispatchKeySet keys, const at::Tensor& image, Rest... rest) {
    Request& current = *std::exchange(request, nullptr);
    Result results = pool(current.form, keys, image, rest...);
    current.input = image, current.has_offsets = std::get<1>(results).scalar_type() != at::kLong;
    return results;
  }

  // The average is computed first. Then ATen's composite runs, and its `mean` is given that result.
  Result mean_composite(c10::DispatchKeySet keys, const at::Tensor& image, c10::SymIntArrayRef output_size) {
    if (!is_plain(keys, image, backend)) return stock(keys, image, output_size);
    for (const c10::SymInt& size : output_size)
      if (size != 1) return stock(keys, image, output_size);
    if (!needs_a_backward(keys, image)) return pool(Form::MEAN, keys, image, output_size);
    at::Tensor mean = (c10::AutoGradMode(false), pool(Form::MEAN, keys, image, output_size));
    Scoped scope(served_mean, &mean);
    return stock(keys, image, output_size);
  }

  const c10::TypedOperatorHandle<Result(const at::Tensor&, Rest...)> typed = op.typed<Result(const at::Tensor&, Rest...)>();
};

// For flagpool's own operators, which compiled code calls whatever the switch says.
struct CustomFront final : Front {
  using Front::Front;

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    if (job == Job::CUSTOM_AUTOGRAD) {  // it is Python too, and in compiled code has nothing to record
      for (const c10::IValue& argument : arguments)
        if (argument.isTensor() && needs_a_backward(keys, argument.toTensor())) return python.callBoxed(op, keys, stack);
      at::AutoDispatchBelowAutograd below;
      return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    Call made = start_call(Form::ATEN);
    for (const c10::IValue& argument : arguments) made.add_boxed(argument);
    if (Results results; replay(made, results)) {
      torch::jit::drop(*stack, count);
      for (size_t i = 0; i < op.schema().returns().size(); ++i) stack->emplace_back(std::move(results[i]));
      return;
    }
    Miss current{name, made, Form::ATEN};
    Scoped scope(miss, &current);
    python.callBoxed(op, keys, stack);
  }
};

template <class Signature>
c10::KernelFunction aten_front(const Site& site) {
  return c10::KernelFunction::makeFromUnboxedFunctor<false, AtenFront<Signature>>(std::make_unique<AtenFront<Signature>>(site));
}

c10::KernelFunction front_for(const Site& site) {
#define FRONT(qualified, Operator) \
  if (!std::strcmp(site.name, qualified)) return aten_front<at::_ops::Operator::schema>(site);
  FLAGPOOL_OPERATORS(FRONT)
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<CustomFront>(site));
}

auto& registrations = *new std::unordered_map<std::string, c10::RegistrationHandleRAII>;

}  // namespace

void attach(Shared* memory, Driver* functions) {
  shared = memory, driver = *functions;
  [[maybe_unused]] static const int once =
      pthread_atfork([] { table.lock.lock(); }, [] { table.lock.unlock(); }, [] { table.lock.unlock(); });
}

// The kernel that an operator has now, or null. `front` takes it over.
void* kernel_at(const char* name, const char* key) try {
  return new c10::SafeKernelFunction(find(name).getComputedKernelForDispatchKey(c10::parseDispatchKey(key)));
} catch (const std::exception&) {
  return nullptr;
}

// Puts a front on top of the kernel that an operator has now. Returns an error, or null.
const char* front(Site* site) try {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&quiet);
  const auto* kernel = new c10::KernelFunction(front_for(*site));  // never freed: a thread may be inside it when it is withdrawn
  const auto name = find(site->name).operator_name();
  const auto key = c10::parseDispatchKey(site->key);
  auto handle = c10::Dispatcher::singleton().registerImpl(name, key, *kernel, std::nullopt, nullptr, site->origin);
  registrations.emplace(std::string(site->name) + site->key, std::move(handle));
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

void withdraw(const char* name, const char* key) { registrations.erase(std::string(name) + key); }

// The form that is wanted, if this thread's call of that operator came through a front. Otherwise -1.
int64_t missed(const char* name) { return miss && miss->name == name ? static_cast<int64_t>(miss->form) : -1; }

// What to do the next time that the call comes which was `missed`.
void remember(Plan* plan) {
  if (miss && miss->call.has_key) table.add(*plan, miss->call.key());
}

void forget(int64_t slot) { table.forget(slot); }

}  // namespace flagpool
