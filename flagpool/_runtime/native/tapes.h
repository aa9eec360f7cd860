// Plays the tapes of `traced.py`: from the sizes of a call to the integers of its plan.

#include <ATen/core/Tensor.h>

#include <numeric>

namespace flagpool {

FLAGPOOL_DECLARATIONS  // from layout.py

namespace {

bool is_aligned(const at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0; }

using Registers = std::vector<int64_t>;

enum class Played { WHOLE, OTHER_BRANCH, TOO_LARGE };

// Division rounds down, as in Python.
Played play(const Line& line, Registers& registers) {
  const int64_t a = registers[line.left], b = registers[line.right];
  int64_t& result = registers[line.result];
  const auto unless = [](bool overflows) { return overflows ? Played::TOO_LARGE : Played::WHOLE; };
  const auto require = [](bool holds) { return holds ? Played::WHOLE : Played::OTHER_BRANCH; };
  if (a == INT64_MIN || b == INT64_MIN) return Played::TOO_LARGE;
  switch (static_cast<Operation>(line.operation)) {
    case Operation::ADD: return unless(__builtin_add_overflow(a, b, &result));
    case Operation::SUBTRACT: return unless(__builtin_sub_overflow(a, b, &result));
    case Operation::MULTIPLY: return unless(__builtin_mul_overflow(a, b, &result));
    case Operation::SHIFT: return unless(b < 0 || b > 62 || __builtin_mul_overflow(a, int64_t{1} << b, &result));
    case Operation::DIVIDE: result = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; return unless(!b);
    case Operation::MODULO: result = b ? a % b + b * (a % b && (a < 0) != (b < 0)) : 0; return unless(!b);
    case Operation::BITS: result = a ? 64 - __builtin_clzll(std::abs(a)) : 0; return Played::WHOLE;
    case Operation::GCD: result = std::gcd(a, b); return Played::WHOLE;
    case Operation::GREATER_OF: result = std::max(a, b); return Played::WHOLE;
    case Operation::LESSER_OF: result = std::min(a, b); return Played::WHOLE;
    case Operation::EQUAL: return require(a == b);
    case Operation::UNEQUAL: return require(a != b);
    case Operation::LESS: return require(a < b);
    case Operation::NOT_LESS: return require(a >= b);
  }
  return Played::TOO_LARGE;
}

// `registers` come with the tape's constants.
Played play(const std::vector<Line>& lines, c10::ArrayRef<const at::Tensor*> tensors, Registers& registers) {
  auto next = registers.begin();
  for (const at::Tensor* tensor : tensors) {
    for (const at::IntArrayRef numbers : {tensor->sizes(), tensor->strides()}) next = std::copy(numbers.begin(), numbers.end(), next);
    *next++ = is_aligned(*tensor);
  }
  for (const Line& line : lines)
    if (const Played played = play(line, registers); played != Played::WHOLE) return played;
  return Played::WHOLE;
}

}  // namespace
}  // namespace flagpool
