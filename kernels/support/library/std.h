// The parts of <cmath>, <limits>, <utility>, <algorithm> and <array> that device code uses.

namespace std {
using ::printf; using ::malloc; using ::free; using ::memcpy; using ::memset; using ::clock_t;
using ::abs; using ::labs; using ::llabs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit;
#define DEVSESSION_MATHS(a, b, c, d) \
    using ::a; using ::a##f; using ::b; using ::b##f; using ::c; using ::c##f; using ::d; using ::d##f;
DEVSESSION_MATHS(acos, acosh, asin, asinh) DEVSESSION_MATHS(atan, atan2, atanh, cbrt)
DEVSESSION_MATHS(ceil, copysign, cos, cosh) DEVSESSION_MATHS(erf, erfc, exp, exp2)
DEVSESSION_MATHS(expm1, fabs, fdim, floor) DEVSESSION_MATHS(fma, fmax, fmin, fmod)
DEVSESSION_MATHS(frexp, hypot, ilogb, ldexp) DEVSESSION_MATHS(lgamma, llrint, llround, log)
DEVSESSION_MATHS(log10, log1p, log2, logb) DEVSESSION_MATHS(lrint, lround, modf, nan)
DEVSESSION_MATHS(nearbyint, nextafter, pow, remainder) DEVSESSION_MATHS(remquo, rint, round, scalbn)
DEVSESSION_MATHS(sin, sinh, sqrt, tan) DEVSESSION_MATHS(tanh, tgamma, trunc, scalbln)
#undef DEVSESSION_MATHS

template <class T> constexpr const T& min(const T& x, const T& y) { return y < x ? y : x; }
template <class T> constexpr const T& max(const T& x, const T& y) { return x < y ? y : x; }
template <class T, class U, enable_if_t<!is_same<T, U>::value, int> = 0>
__device__ auto min(T x, U y) -> decltype(::min(x, y)) { return ::min(x, y); }
template <class T, class U, enable_if_t<!is_same<T, U>::value, int> = 0>
__device__ auto max(T x, U y) -> decltype(::max(x, y)) { return ::max(x, y); }
template <class T, class Less> constexpr const T& min(const T& x, const T& y, Less less) { return less(y, x) ? y : x; }
template <class T, class Less> constexpr const T& max(const T& x, const T& y, Less less) { return less(x, y) ? y : x; }
template <class T> constexpr T devsession_extreme(const T* next, const T* end, T best, bool least) {
    return next == end ? best : devsession_extreme(next + 1, end, (least ? *next < best : best < *next) ? *next : best, least);
}
template <class T> constexpr T min(initializer_list<T> all) { return devsession_extreme(all.begin(), all.end(), *all.begin(), true); }
template <class T> constexpr T max(initializer_list<T> all) { return devsession_extreme(all.begin(), all.end(), *all.begin(), false); }
template <class T> constexpr const T& clamp(const T& x, const T& least, const T& most) {
    return x < least ? least : most < x ? most : x;
}
template <class T> __device__ void swap(T& x, T& y) {
    T held = static_cast<T&&>(x);
    x = static_cast<T&&>(y);
    y = static_cast<T&&>(held);
}

template <class T, T... I> struct integer_sequence {
    typedef T value_type;
    static constexpr size_t size() { return sizeof...(I); }
};
template <class Half, bool Odd> struct devsession_doubled;
template <class T, T... I> struct devsession_doubled<integer_sequence<T, I...>, false> {
    typedef integer_sequence<T, I..., T(sizeof...(I) + I)...> type;
};
template <class T, T... I> struct devsession_doubled<integer_sequence<T, I...>, true> {
    typedef integer_sequence<T, 0, T(1 + I)..., T(1 + sizeof...(I) + I)...> type;
};
template <class T, size_t N> struct devsession_count : devsession_doubled<typename devsession_count<T, N / 2>::type, N % 2> {};
template <class T> struct devsession_count<T, 0> { typedef integer_sequence<T> type; };
template <class T, T N> using make_integer_sequence = typename devsession_count<T, N>::type;
template <size_t... I> using index_sequence = integer_sequence<size_t, I...>;
template <size_t N> using make_index_sequence = make_integer_sequence<size_t, N>;
template <class... T> using index_sequence_for = make_index_sequence<sizeof...(T)>;

template <class T, class U> struct pair {
    T first;
    U second;
    constexpr pair() : first(), second() {}
    constexpr pair(const T& first, const U& second) : first(first), second(second) {}
    pair(const pair&) = default;
    __device__ pair& operator=(const pair& other) { return first = other.first, second = other.second, *this; }
};
template <class T> struct tuple_size;
template <size_t I, class T> struct tuple_element;
template <class T, class U> constexpr pair<T, U> make_pair(T first, U second) { return {first, second}; }

template <class T, size_t N> struct array {
    T elements[N];
    typedef T value_type;
    constexpr size_t size() const { return N; }
    __device__ T& operator[](size_t index) { return elements[index]; }
    constexpr const T& operator[](size_t index) const { return elements[index]; }
    __device__ T* data() { return elements; }
    constexpr const T* data() const { return elements; }
    __device__ T* begin() { return elements; }
    constexpr const T* begin() const { return elements; }
    __device__ T* end() { return elements + N; }
    constexpr const T* end() const { return elements + N; }
};

// It has only what is right for the type, so that any other use is an error.
template <class T> struct numeric_limits {
    static constexpr bool is_specialized = false;
};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <class T, int Digits, int Digits10> struct devsession_limits {
    static constexpr bool is_specialized = true, is_signed = T(-1) < 0, is_integer = T(0.5) == 0;
    static constexpr bool is_exact = is_integer, is_iec559 = !is_integer, has_infinity = !is_integer, has_quiet_NaN = !is_integer;
    static constexpr int radix = 2, digits = Digits, digits10 = Digits10;
};
template <class T, int Digits = 8 * sizeof(T) - (T(-1) < 0)>
struct devsession_integer_limits : devsession_limits<T, Digits, Digits * 3 / 10> {
    static constexpr T max() { return T(~0ull >> (64 - Digits)); }
    static constexpr T min() { return T(~max()); }
    static constexpr T lowest() { return min(); }
    static constexpr T epsilon() { return 0; }
    static constexpr T infinity() { return 0; }
    static constexpr T quiet_NaN() { return 0; }
};
template <> struct numeric_limits<bool> {
    static constexpr bool is_specialized = true, is_signed = false, is_integer = true;
    static constexpr int digits = 1;
    static constexpr bool max() { return true; }
    static constexpr bool min() { return false; }
    static constexpr bool lowest() { return false; }
};
#define DEVSESSION_INTEGER(T) template <> struct numeric_limits<T> : devsession_integer_limits<T> {};
#define DEVSESSION_INTEGERS(T) DEVSESSION_INTEGER(signed T) DEVSESSION_INTEGER(unsigned T)
DEVSESSION_INTEGER(char) DEVSESSION_INTEGERS(char) DEVSESSION_INTEGERS(short) DEVSESSION_INTEGERS(int)
DEVSESSION_INTEGERS(long) DEVSESSION_INTEGERS(long long)
#define DEVSESSION_REAL(T, NAME, digits, digits10, exponent)                           \
    template <> struct numeric_limits<T> : devsession_limits<T, digits, digits10> {    \
        static constexpr int max_exponent = exponent, min_exponent = 3 - exponent;     \
        static constexpr T max() { return NAME##_MAX; }                                \
        static constexpr T min() { return NAME##_MIN; }                                \
        static constexpr T lowest() { return -NAME##_MAX; }                            \
        static constexpr T epsilon() { return NAME##_EPSILON; }                        \
        static constexpr T denorm_min() { return NAME##_MIN * NAME##_EPSILON; }        \
        static constexpr T infinity() { return INFINITY; }                             \
        static constexpr T quiet_NaN() { return NAN; }                                 \
    };
DEVSESSION_REAL(float, FLT, 24, 6, 128)
DEVSESSION_REAL(double, DBL, 53, 15, 1024)
#undef DEVSESSION_REAL
#undef DEVSESSION_INTEGERS
#undef DEVSESSION_INTEGER
} // namespace std
