// A module's parameters, and the checks of a call's numbers and shapes that every caller shares.
//
// The compiler defines these for each module:
//
//   kSignature     its Signature
//   make_plan      fills in a Plan from the symbols' values, or refuses them
//   check_tables   checks the contents of the tables that are in host memory
#pragma once
#include <stdio.h>

#include <initializer_list>

#include "ffi.h"

#pragma GCC visibility push(default)
extern "C" {
#include "common.h"
}
#pragma GCC visibility pop

typedef __int128 Size;  // Wide enough for sizes that are far past the limit.
using Value = tvm_vision_value;

constexpr int kMostParameters = 128, kMostSymbols = 256, kMostAxes = 6;
constexpr Size kMostElements = 2000000000;
constexpr double kUnbounded = __builtin_inf();

// Released modules fill this in for later callers, so its fields cannot change.
struct Plan {
  Size shapes[kMostParameters][kMostAxes];
  Size scratch;  // In words of 8 bytes. It is at least 1, so that `main` always gets an address.
  char refusal[256];

  int64_t used_scratch_words() const { return scratch > 1 ? scratch : 0; }

  template <class... Values> bool refuse(const char* format, Values... values) {
    snprintf(refusal, sizeof refusal, format, values...);
    return false;
  }
};
using Planner = bool (*)(const Size* symbols, Plan& plan);

enum Kind { kInteger, kReal, kCompact, kStrided, kConstant };
struct Range { double least, most; bool allows_nan; };

struct Parameter {
  const char* name;
  Kind kind;
  DLDataType dtype;
  int rank;
  Range range;  // Of a scalar.

  bool is_scalar() const { return kind < kCompact; }

  bool check_number(double number, Plan& plan) const {
    if (number != number) return range.allows_nan || plan.refuse("%s: expected a number, got nan", name);
    if (number < range.least) return plan.refuse("%s: expected at least %.10g, got %.10g", name, range.least, number);
    return number <= range.most || plan.refuse("%s: expected at most %.10g, got %.10g", name, range.most, number);
  }
};

// A name in the size formulas: an axis of an argument, or an integer argument itself if `axis` is -1.
struct Symbol { const char* name; int argument, axis; };

// Each check returns false with the reason in `plan.refusal`.
struct Signature {
  int argument_count, parameter_count, symbol_count;  // The parameters are the arguments, then the results.
  const Parameter* parameters;
  const Symbol* symbols;

  // Plans a call from each symbol's value.
  bool plan_sizes(Planner planner, const int64_t* sizes, Plan& plan) const {
    Size wide[kMostSymbols];
    for (int i = 0; i < symbol_count; ++i) {
      auto [name, argument, axis] = symbols[i];
      if (axis < 0 && !parameters[argument].check_number(sizes[i], plan)) return false;
      if (axis >= 0 && (sizes[i] < 0 || sizes[i] > kMostElements))
        return plan.refuse("%s: expected 0 to %ld, got %ld", name, long(kMostElements), sizes[i]);
      wide[i] = sizes[i];
    }
    return planner(wide, plan);
  }

  // Plans a call from its arguments, and checks the shapes of the first `count` values.
  bool plan_values(Planner planner, const Value* values, int count, Plan& plan) const {
    for (int i = 0; i < count; ++i)
      if (!values || (parameters[i].rank && !values[i].shape))
        return plan.refuse("%s: expected a shape, got null", parameters[i].name);
    int64_t sizes[kMostSymbols];
    for (int i = 0; i < symbol_count; ++i) {
      auto [name, argument, axis] = symbols[i];
      if (axis < 0 && !parameters[argument].check_number(values[argument].number, plan)) return false;
      sizes[i] = axis < 0 ? int64_t(values[argument].number) : values[argument].shape[axis];
    }
    if (!plan_sizes(planner, sizes, plan)) return false;
    for (int i = 0; i < count; ++i)
      for (int axis = 0; axis < parameters[i].rank; ++axis)
        if (long expected = plan.shapes[i][axis], got = values[i].shape[axis]; got != expected)
          return plan.refuse("%s: expected %ld along axis %d, got %ld", parameters[i].name, expected, axis, got);
    return true;
  }

  // The real numbers do not affect the plan, so a caller need not know them until it runs.
  bool check_reals(const Value* values, Plan& plan) const {
    for (int i = 0; i < argument_count; ++i)
      if (parameters[i].kind == kReal && !parameters[i].check_number(values[i].number, plan)) return false;
    return true;
  }
};

inline int64_t elements_of(const DLTensor& tensor) {
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) elements *= tensor.shape[axis];
  return elements;
}

inline size_t bytes_of(const DLTensor& tensor) { return elements_of(tensor) * (tensor.dtype.bits / 8); }

// The rest is for `make_plan` and `check_tables`.
template <class Element> struct Table {
  const DLTensor& tensor;

  // Integers are widened, so that no arithmetic on them overflows.
  auto at(int64_t i) const { return static_cast<const Element*>(tensor.data)[i] + int64_t(0); }
  auto at(int64_t row, int64_t column) const { return at(row * tensor.shape[1] + column); }
};

inline Size min_of(Size a, Size b) { return a < b ? a : b; }
inline Size max_of(Size a, Size b) { return a > b ? a : b; }

inline Size floor_divide(Size a, Size b) {
  if (b && !((a | b) >> 32)) return uint32_t(a) / uint32_t(b);  // A wide division is a slow library call.
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

inline Size floor_modulo(Size a, Size b) { return a - b * floor_divide(a, b); }

inline bool fits(std::initializer_list<Size> shape) {
  Size elements = 1;
  for (Size extent : shape) {
    if (extent < 0 || extent > kMostElements) return false;
    elements = min_of(elements * extent, kMostElements + 1);
  }
  return elements <= kMostElements;
}
