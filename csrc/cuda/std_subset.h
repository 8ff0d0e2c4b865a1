// The parts of the standard library that kernels use. NVRTC has no standard headers.
#pragma once

using int32_t = int;
using int64_t = long long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uintptr_t = unsigned long long;

namespace std {

using ptrdiff_t = long long;
using ::erf, ::exp, ::fabs, ::memcpy, ::sqrt;

template <class T, T Value>
struct integral_constant {
  static constexpr T value = Value;
};

template <class T, T... Values>
struct integer_sequence {};

template <class T>
constexpr bool is_class_v = __is_class(T);

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
struct numeric_limits {
  static constexpr T epsilon() { return sizeof(T) == 8 ? 0x1p-52 : 0x1p-23; }
  static T quiet_NaN() { return __int_as_float(0x7fc00000); }
};

}  // namespace std
