// Where C++ leaves a result open: the GPU's result if the source could be made to ask for it, and otherwise a fault.
#pragma once

namespace devsession_cpu {
struct Place {
    const char* file;
    unsigned line, column;
};

// A GPU's conversions saturate. NaN gives 0, or the top bit alone if either type has 64 bits.
template <class Integer, class Real> constexpr Integer to_integer(Real x) {
    const Integer top = Integer(1ull << (8 * sizeof(Integer) - 1)), least = Integer(-1) < 0 ? top : 0;
    if (x != x) return sizeof(Integer) == 8 || sizeof(Real) == 8 ? top : 0;
    return x <= Real(least) ? least : x >= Real(Integer(~least)) ? ~least : Integer(x);
}

template <class T> struct Shifted {
    T value;
    template <class By> constexpr T operator<<(By by) const { return unsigned(by) < 8 * sizeof(T) ? value << unsigned(by) : 0; }
    template <class By> constexpr T operator>>(By by) const {
        return unsigned(by) < 8 * sizeof(T) ? value >> unsigned(by) : value < 0 ? -1 : 0;
    }
};

template <class To> struct Saturated {
    To value;
    template <class From> constexpr explicit Saturated(From x) : value((To)x) {}
    constexpr explicit Saturated(float x) : value(to_integer<To>(x)) {}
    constexpr explicit Saturated(double x) : value(to_integer<To>(x)) {}
    constexpr explicit operator To() const { return value; }
};
template <class T> struct Cast { typedef T type; };
#define DEVSESSION_CAST(T) template <> struct Cast<T> { typedef Saturated<T> type; }; template <> struct Cast<unsigned T> { typedef Saturated<unsigned T> type; };
DEVSESSION_CAST(int) DEVSESSION_CAST(long) DEVSESSION_CAST(long long)
#undef DEVSESSION_CAST

template <class T> struct Wrapped { T value; };
} // namespace devsession_cpu

// `(int)x` becomes `(int)(devsession_cast<int>)x`.
template <class To> using devsession_cast = typename devsession_cpu::Cast<To>::type;

// `unwrap` gives back what `(x), wrap()` took: nothing, a value, or a reference that can be written through. A
// `const` one may refer to an operand that is gone by then.
struct devsession_wrap {
    template <class T> friend constexpr devsession_cpu::Wrapped<T> operator,(T&& x, devsession_wrap) { return {static_cast<T&&>(x)}; }
    template <class T> friend constexpr auto operator,(const T& x, devsession_wrap) {
        if constexpr (__is_trivially_copyable(T) && __is_constructible(T, const T&)) return devsession_cpu::Wrapped<T>{x};
        else return devsession_cpu::Wrapped<const T&>{x};
    }
};
template <class T> constexpr T devsession_unwrap(devsession_cpu::Wrapped<T>&& wrapped) { return static_cast<T&&>(wrapped.value); }
constexpr void devsession_unwrap(devsession_wrap) {}

// `x << n` becomes `x << devsession_shift() << n`.
struct devsession_shift {
    template <class T> friend constexpr auto operator<<(T x, devsession_shift) { return devsession_cpu::Shifted<decltype(+x)>{+x}; }
};

// The sanitizers' handlers. The compilers declare these names themselves, each with its own types.
#define DEVSESSION_CHECK(name, ...)                                                                         \
    DEVSESSION_OPAQUE void devsession_check_##name(devsession_cpu::Place*) asm("__ubsan_handle_" #name);    \
    DEVSESSION_OPAQUE void devsession_check_##name(devsession_cpu::Place* place) { __VA_ARGS__; }
#define DEVSESSION_FAULT(name, what) DEVSESSION_CHECK(name, devsession_cpu::block->fail(devsession_cpu::block, what, place->file, place->line, __builtin_return_address(0)))
DEVSESSION_FAULT(divrem_overflow, "an integer division by zero, or of the least integer by -1,")
DEVSESSION_FAULT(missing_return, "no `return` at the end of the function")
DEVSESSION_FAULT(type_mismatch_v1_abort, "a misaligned address")
DEVSESSION_FAULT(shift_out_of_bounds_abort, "a shift by its type's width or more")
DEVSESSION_FAULT(float_cast_overflow_abort, "a float that does not fit the integer type that it is converted to")

// Signed integers wrap, as on a GPU.
DEVSESSION_CHECK(add_overflow) DEVSESSION_CHECK(sub_overflow) DEVSESSION_CHECK(mul_overflow) DEVSESSION_CHECK(negate_overflow)
#undef DEVSESSION_FAULT
#undef DEVSESSION_CHECK
