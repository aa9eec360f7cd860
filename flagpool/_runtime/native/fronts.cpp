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

// From a front to Python. A boxed call gives its tensors away, so the keys are made first.
struct Miss {
  Miss(const std::string& name, const Call& call, Form form) : name(name), form(form) {
    if (call.has_key) key = call.key(), kind = call.kind();
  }

  const std::string& name;
  const Form form;
  Numbers key, kind;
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

bool has_names(const Call& call) {
  return std::any_of(call.tensors.begin(), call.tensors.end(), [](const at::Tensor* tensor) { return has_names(tensor); });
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
        families(site.families),
        dims(site.dims),
        beneath(static_cast<c10::SafeKernelFunction*>(site.beneath)),
        python(op.getComputedKernelForDispatchKey(key)) {}

  // At exit, torch unregisters Python's kernels.
  bool is_on() const { return (shared->families & families) && python.token_->isValid(); }

  Call start_call(Form form) const {
    Call call;
    call.dims = dims;
    call.add(reinterpret_cast<intptr_t>(op.operatorDef_));
    call.add(static_cast<int>(form) << 1 | shared->keeps_layout);
    return call;
  }

  const std::string name;
  const c10::OperatorHandle op;
  const c10::DispatchKey key, backend;
  const int64_t families, dims;
  const std::unique_ptr<c10::SafeKernelFunction> beneath;
  const c10::SafeKernelFunction python;
};

// Whether no other library has put its kernel on top of a leaf's front.
bool is_ours(const c10::OperatorHandle& op, const at::Tensor& tensor) {
  const c10::DispatchKeySet backend(tensor.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  const auto* front = dynamic_cast<const Front*>(op.operatorDef_->op.lookup(backend).boxed_kernel_func_.getFunctor());
  return front && front->python.token_->isValid();
}

using Pair = std::tuple<at::Tensor, at::Tensor>;

// The front of one of ATen's operators. It is unboxed, so that a call which it passes on costs next to nothing.
template <class Result, class... Args>
struct Typed : Front {
  using Front::Front;

  Result call(const c10::SafeKernelFunction& kernel, c10::DispatchKeySet keys, Args... args) const {
    return kernel.kernel_.call<Result, Args...>(op, keys, args...);
  }

  Result stock(c10::DispatchKeySet keys, Args... args) const {
    if (!beneath) return typed.redispatch(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), args...);
    // If that was another library's and has gone, Python finds the next.
    return call(beneath->token_->isValid() || !python.token_->isValid() ? *beneath : python, keys, args...);
  }

  // `packed` makes the operator's result of a replay's.
  template <class Packing>
  Result take(const Call& made, Form form, Packing packed, c10::DispatchKeySet keys, Args... args) const {
    Results results;
    const Outcome outcome = replay(made, results);
    if (outcome != Outcome::FOR_PYTHON) return outcome == Outcome::DONE ? packed(results) : stock(keys, args...);
    Miss current{name, made, form};
    Scoped scope(miss, &current);
    return call(python, keys, args...);
  }

  Result pool(Form form, c10::DispatchKeySet keys, Args... args) const {
    Call made = start_call(form);
    (made.add(args), ...);
    if constexpr ((std::is_same_v<Args, const at::Tensor&> && ...)) {  // an adaptive backward: its gradient stands for `output_size`
      const at::Tensor& gradient = std::get<0>(std::tie(args...));
      if (made.has_key && gradient.dim() > dims) made.add(gradient.sizes().slice(gradient.dim() - dims));
    }
#if FLAGPOOL_NAMED_TENSORS
    if (has_names(made)) {  // PyTorch passes no named tensor to a Python kernel
      Result result = (at::NoNamesGuard(), pool(form, keys, args...));
      if constexpr (std::is_same_v<Result, Pair>)
        std::apply([&](auto&... each) { (at::namedinference::propagate_names(each, *made.tensors[0]), ...); }, result);
      return result;
    }
#endif
    const auto packed = [&](Results& results) -> Result {
      if constexpr (std::is_same_v<Result, Pair>) return {results[0], results[form != Form::VALUES]};  // the composite drops the second
      else return std::move(results[0]);
    };
    return take(made, form, packed, keys, args...);
  }

  const c10::TypedOperatorHandle<Result(Args...)> typed = op.typed<Result(Args...)>();
};

template <class Result, class... Args>
struct Leaf : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    return this->is_on() ? this->pool(Form::ATEN, keys, args...) : this->stock(keys, args...);
  }
};

// An overload that writes into given tensors is left to Python.
template <class Result, class... Args>
struct Writing : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    return this->is_on() ? this->call(this->python, keys, args...) : this->stock(keys, args...);
  }
};

// ATen's composite runs as ever, and ATen makes the node. But the leaf is told that nobody has asked for indices.
template <class Result, class... Args>
struct MaxComposite : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    const at::Tensor& image = std::get<0>(std::tie(args...));
    if (!this->is_on() || !is_plain(keys, image, this->backend) || !is_ours(leaf, image)) return this->stock(keys, args...);
    const bool trains = needs_a_backward(keys, image);
    // A checkpoint may recompute on the other side of the switch, so under hooks we save just what stock saves.
    if (trains && at::SavedTensorDefaultHooks::get_hooks(true)) return this->stock(keys, args...);
    Request current{trains ? Form::OFFSETS : Form::VALUES};
    Scoped scope(request, &current);
    Result result = this->stock(keys, args...);
    if (trains && current.input.defined()) hook(result, current.input, current.has_offsets);
    return result;
  }

  const c10::OperatorHandle leaf = find(this->name == "aten::max_pool3d" ? "aten::max_pool3d_with_indices" : "aten::max_pool2d_with_indices");
};

template <class Result, class... Args>
struct Max : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    if (!this->is_on()) return this->stock(keys, args...);
    Request* asked = std::exchange(request, nullptr);
    Result results = this->pool(asked ? asked->form : Form::ATEN, keys, args...);
    if (asked) asked->input = std::get<0>(std::tie(args...)), asked->has_offsets = std::get<1>(results).scalar_type() != at::kLong;
    return results;
  }
};

// The backward of a forward that saved offsets stays on flagpool after the switch is off.
template <class Result, class... Args>
struct MaxBackward : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    const at::Tensor& winners = std::get<sizeof...(Args) - 1>(std::tie(args...));
    if (winners.scalar_type() != at::kLong && is_in_a_max_backward()) return this->pool(Form::OFFSETS, keys, args...);
    return this->is_on() ? this->pool(Form::ATEN, keys, args...) : this->stock(keys, args...);
  }
};

// A global average is computed first. Then ATen's composite runs, and its `mean` is given that result.
template <class Result, class... Args>
struct MeanComposite : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, const at::Tensor& image, c10::SymIntArrayRef output_size) {
    const auto is_one = [](const c10::SymInt& size) { return size == 1; };
    if (!this->is_on() || !is_plain(keys, image, this->backend) || !std::all_of(output_size.begin(), output_size.end(), is_one))
      return this->stock(keys, image, output_size);
    if (!needs_a_backward(keys, image)) return this->pool(Form::MEAN, keys, image, output_size);
    Call made = this->start_call(Form::MEAN);
    made.add(image), made.add(output_size);
    Results results;
    const Outcome outcome = replay(made, results);
    if (outcome == Outcome::FOR_PYTHON) {
      Miss current{this->name, made, Form::MEAN};
      Scoped scope(miss, &current);
      results[0] = (c10::AutoGradMode(false), this->call(this->python, keys, image, output_size));
    }
    Scoped scope(served_mean, outcome == Outcome::FOR_STOCK ? nullptr : &results[0]);
    return this->stock(keys, image, output_size);
  }
};

template <class Result, class... Args>
struct ServedMean : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    return served_mean ? std::move(*std::exchange(served_mean, nullptr)) : this->stock(keys, args...);
  }
};

// Most convolutions mix channels or are trained. That is told before a key is made.
bool is_filter(const Front& front, const at::Tensor& weight, bool transposed) {
  const int64_t dims = weight.dim() - 2, conv1d = front.families & -front.families;
  if (dims < 1 || dims > 3 || !(shared->families & conv1d << (dims - 1))) return false;
  if (weight.size(1) != 1 || transposed || weight.requires_grad() || !front.is_on()) return false;
  // torch.jit.trace records what ATen's own kernel calls, and would miss ours.
  return !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// With the settings that decide the layout of stock's result.
template <class... Args>
Call filter_call(const Front& front, const Args&... args) {
  Call made = front.start_call(Form::ATEN);
  const at::Context& context = at::globalContext();
  made.add(context.userEnabledCuDNN() << 1 | (context.deterministicCuDNN() || context.deterministicAlgorithms()));
  (made.add(args), ...);
  return made;
}

template <class Result, class... Args>
struct Filter : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    const auto& [image, weight, bias, stride, padding, dilation, transposed, output_padding, groups] = std::tie(args...);
    if (!is_filter(*this, weight, transposed)) return this->stock(keys, args...);
    const Call made = filter_call(*this, image, weight, weight.sizes(), bias, stride, padding, dilation, output_padding, groups.expect_int());
    if (has_names(made)) return this->stock(keys, args...);
    return this->take(made, Form::ATEN, [](Results& results) { return std::move(results[0]); }, keys, args...);
  }
};

template <class Result, class... Args>
struct FilterBackward : Typed<Result, Args...> {
  using Typed<Result, Args...>::Typed;

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    auto arguments = std::tuple<Args...>(args...);
    auto& [gradient, image, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, wanted] = arguments;
    if (!is_filter(*this, weight, transposed) || !wanted[0] || wanted[1]) return this->stock(keys, args...);
    const Call made = filter_call(*this, gradient, image, weight, weight.sizes(), stride, padding, dilation, output_padding, groups.expect_int());
    if (has_names(made)) return this->stock(keys, args...);
    const bool wants_bias = wanted[2];
    wanted = {false, false, true};
    const auto packed = [&](Results& results) {
      Result gradients = wants_bias ? std::apply([&](auto&... each) { return this->stock(keys, each...); }, arguments) : Result();
      return Result(std::move(results[0]), at::Tensor(), std::get<2>(gradients));
    };
    return this->take(made, Form::ATEN, packed, keys, args...);
  }
};

// For flagpool's own operators, which compiled code calls whatever the switch says.
struct CustomFront final : Front {
  using Front::Front;

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    if (key != backend) {  // the autograd kernel is Python too, and in compiled code has nothing to record
      for (const c10::IValue& argument : arguments)
        if (argument.isTensor() && needs_a_backward(keys, argument.toTensor())) return python.callBoxed(op, keys, stack);
      at::AutoDispatchBelowAutograd below;
      return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    Call made = start_call(Form::ATEN);
    for (const c10::IValue& argument : arguments) made.add_boxed(argument);
    if (Results results; replay(made, results) == Outcome::DONE) {
      torch::jit::drop(*stack, count);
      for (size_t i = 0; i < op.schema().returns().size(); ++i) stack->emplace_back(std::move(results[i]));
      return;
    }
    Miss current{name, made, Form::ATEN};
    Scoped scope(miss, &current);
    python.callBoxed(op, keys, stack);
  }
};

template <template <class, class...> class Kind, class Result, class... Args>
c10::KernelFunction aten_front(const Site& site, Result (*signature)(Args...)) {
  using Made = Kind<Result, Args...>;
  return c10::KernelFunction::makeFromUnboxedFunctor<false, Made>(std::make_unique<Made>(site));
}

c10::KernelFunction front_for(const Site& site) {
#define FRONT(qualified, Operator, Kind) \
  if (!std::strcmp(site.name, qualified)) return aten_front<Kind>(site, &at::_ops::Operator::call);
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

// What to do the next time that the call comes which was `missed`: one plan, or all the patterns of its kind.
void remember(Plan* plans, int64_t count) {
  if (!miss || miss->key.empty()) return;
  Numbers key = plans->most_cells || plans->line_count ? miss->kind : miss->key;
  if (plans->line_count) key.push_back(kPatterns);
  table.add(std::make_shared<const Known>(plans, count, key.view()));
}

void forget(int64_t slot) { table.forget(slot); }

}  // namespace flagpool
