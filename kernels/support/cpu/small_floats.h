// A 16-bit float and its pair. half.h and bfloat16.h each include this once, after naming the types
// in macros. Results are computed in a wider type and rounded once. The user's macros are in force
// here, hence the trailing underscores.

#ifndef DEVSESSION_SMALL_FLOATS
#define DEVSESSION_SMALL_FLOATS
namespace devsession_cpu {
// The conversions are spelled out, because many compilers in use lack `_Float16` and `__bf16`.
template <int Fraction_> inline unsigned short encode_(double x_, Rounding mode_) {
    constexpr int bias_ = (1 << (14 - Fraction_)) - 1, infinity_ = 0x7fff >> Fraction_ << Fraction_;
    if (x_ != x_) return 0x7fff;
    const long long all_ = __double_as_longlong(x_);
    const int power_ = (all_ >> 52 & 2047) - 1023, kept_power_ = power_ > -bias_ ? power_ : 1 - bias_;
    const long long digits_ = (all_ & ((1ll << 52) - 1)) | (long long)(x_ != 0) << 52;
    const int dropped_ = llmin(52 - Fraction_ + kept_power_ - power_, 60);
    const long long rest_ = digits_ & ((1ll << dropped_) - 1);
    const bool away_ = mode_ == (all_ < 0 ? round_rd : round_ru);

    long long size_ = ((kept_power_ + bias_ - 1) << Fraction_) + (digits_ >> dropped_);
    size_ += mode_ == round_rn ? rest_ + size_ % 2 > 1ll << (dropped_ - 1) : away_ && rest_;
    const bool may_overflow_ = mode_ == round_rn || away_ || __builtin_isinf(x_);
    return (all_ < 0) << 15 | llmin(size_, infinity_ - !may_overflow_);
}

template <int Fraction_> inline float decode_(unsigned bits_) {
    if (Fraction_ == 7) return __uint_as_float(bits_ << 16);
    const unsigned sign_ = bits_ >> 15 << 31, size_ = bits_ & 0x7fff;
    if (size_ < 0x400) return (sign_ ? -0x1p-24f : 0x1p-24f) * size_;
    return __uint_as_float(sign_ | ((size_ << 13) + ((size_ < 0x7c00 ? 112 : 224) << 23)));
}

// Of the two doubles around an inexact result, the odd one rounds again as the exact result would.
inline double to_odd_(double nearest_, double error_) {
    const bool moves_ = (error_ < 0 || error_ > 0) && __double_as_longlong(nearest_) % 2 == 0;
    return moves_ ? __builtin_nextafter(nearest_, error_ * __builtin_inf()) : nearest_;
}
template <class Number_> inline double widen_(Number_ x_) {
    if constexpr (is_among<Number_, long long, unsigned long long>) return to_odd_(x_, (long double)x_ - double(x_));
    else return x_;
}
inline double fused_(double x_, double y_, double z_) {
    const double product_ = x_ * y_, sum_ = product_ + z_, added_ = sum_ - product_;
    return to_odd_(sum_, (product_ - (sum_ - added_)) + (z_ - added_));
}
} // namespace devsession_cpu
#endif

struct DEVSESSION_RAW_ONE { unsigned short x; };
struct alignas(4) DEVSESSION_RAW_TWO { unsigned short x, y; };

#define DEVSESSION_VALUE(one) devsession_cpu::decode_<DEVSESSION_FRACTION>(DEVSESSION_RAW_ONE(one).x)
#define DEVSESSION_ROUNDED(value, mode)                                                            \
    DEVSESSION_RAW_ONE{devsession_cpu::encode_<DEVSESSION_FRACTION>(devsession_cpu::widen_(value), \
                                                                    devsession_cpu::round##mode)}

// It has exactly NVIDIA's constructors, assignments and conversions, so that the same expressions
// are ambiguous.
struct DEVSESSION_ONE {
    DEVSESSION_ONE() = default;
    constexpr DEVSESSION_ONE(const DEVSESSION_RAW_ONE& raw_) : bits_(raw_.x) {}
    DEVSESSION_ONE& operator=(const DEVSESSION_RAW_ONE& raw_) { return bits_ = raw_.x, *this; }
    volatile DEVSESSION_ONE& operator=(const DEVSESSION_RAW_ONE& raw_) volatile { return bits_ = raw_.x, *this; }
    volatile DEVSESSION_ONE& operator=(const volatile DEVSESSION_RAW_ONE& raw_) volatile {
        return bits_ = raw_.x, *this;
    }
    operator DEVSESSION_RAW_ONE() const { return {bits_}; }
    operator DEVSESSION_RAW_ONE() const volatile { return {bits_}; }

#ifdef DEVSESSION_CONVERSIONS
#define DEVSESSION_FROM(Number)                                         \
    DEVSESSION_ONE(Number x_) : bits_(DEVSESSION_ROUNDED(x_, _rn).x) {} \
    DEVSESSION_ONE& operator=(Number x_) { return *this = DEVSESSION_ONE(x_); }
#define DEVSESSION_TO(Integer) \
    operator Integer() const { return devsession_cpu::to_integer<Integer>(__builtin_truncf(operator float())); }
    DEVSESSION_FROM(float) DEVSESSION_FROM(double) DEVSESSION_FROM(short) DEVSESSION_FROM(unsigned short)
    DEVSESSION_FROM(int) DEVSESSION_FROM(unsigned) DEVSESSION_FROM(long long) DEVSESSION_FROM(unsigned long long)
    DEVSESSION_ONE(long x_) : DEVSESSION_ONE((long long)x_) {}
    DEVSESSION_ONE(unsigned long x_) : DEVSESSION_ONE((unsigned long long)x_) {}
    explicit DEVSESSION_ONE(DEVSESSION_OTHER);

    operator float() const { return devsession_cpu::decode_<DEVSESSION_FRACTION>(bits_); }
    constexpr operator bool() const { return bits_ & 0x7fff; }
    DEVSESSION_TO(char) DEVSESSION_TO(signed char) DEVSESSION_TO(unsigned char) DEVSESSION_TO(short)
    DEVSESSION_TO(unsigned short) DEVSESSION_TO(int) DEVSESSION_TO(unsigned) DEVSESSION_TO(long)
    DEVSESSION_TO(unsigned long) DEVSESSION_TO(long long) DEVSESSION_TO(unsigned long long)
#undef DEVSESSION_FROM
#undef DEVSESSION_TO
#endif

protected:
    unsigned short bits_;
};

// Like NVIDIA's, it is not trivially copyable.
struct alignas(4) DEVSESSION_TWO {
    DEVSESSION_ONE x, y;
    DEVSESSION_TWO() = default;
    constexpr DEVSESSION_TWO(const DEVSESSION_ONE& x_, const DEVSESSION_ONE& y_) : x(x_), y(y_) {}
    DEVSESSION_TWO(const DEVSESSION_TWO& other_) : x(other_.x), y(other_.y) {}
    DEVSESSION_TWO& operator=(const DEVSESSION_TWO& other_) { return x = other_.x, y = other_.y, *this; }
    DEVSESSION_TWO(const DEVSESSION_RAW_TWO& raw_) : x(DEVSESSION_RAW_ONE{raw_.x}), y(DEVSESSION_RAW_ONE{raw_.y}) {}
    operator DEVSESSION_RAW_TWO() const { return {DEVSESSION_RAW_ONE(x).x, DEVSESSION_RAW_ONE(y).x}; }
};

template <> inline constexpr bool devsession_cpu::takes_cache_hints<DEVSESSION_ONE> = true;
template <> inline constexpr bool devsession_cpu::takes_cache_hints<DEVSESSION_TWO> = true;

// Conversions.
#define DEVSESSION_FROM(name, Number, mode) \
    inline DEVSESSION_ONE DEVSESSION_NAME(name##2, mode)(Number x_) { return DEVSESSION_ROUNDED(x_, mode); }
#define DEVSESSION_TO(name, Integer, whole) \
    inline Integer name(DEVSESSION_ONE x_) { return devsession_cpu::to_integer<Integer>(whole(DEVSESSION_VALUE(x_))); }
#define DEVSESSION_BOTH_WAYS(name, Integer, mode, whole) \
    DEVSESSION_FROM(__##name, Integer, mode)             \
    DEVSESSION_TO(DEVSESSION_NAME(__, 2##name##mode), Integer, whole)
#define DEVSESSION_MODE(mode, whole)                          \
    DEVSESSION_FROM(__float, float, mode)                     \
    DEVSESSION_BOTH_WAYS(short, short, mode, whole)           \
    DEVSESSION_BOTH_WAYS(ushort, unsigned short, mode, whole) \
    DEVSESSION_BOTH_WAYS(int, int, mode, whole)               \
    DEVSESSION_BOTH_WAYS(uint, unsigned, mode, whole)         \
    DEVSESSION_BOTH_WAYS(ll, long long, mode, whole)          \
    DEVSESSION_BOTH_WAYS(ull, unsigned long long, mode, whole)
DEVSESSION_MODE(_rn, rintf) DEVSESSION_MODE(_rz, truncf) DEVSESSION_MODE(_ru, ceilf) DEVSESSION_MODE(_rd, floorf)
DEVSESSION_TO(DEVSESSION_NAME(__, 2char_rz), signed char, truncf)
DEVSESSION_TO(DEVSESSION_NAME(__, 2uchar_rz), unsigned char, truncf)
inline DEVSESSION_ONE DEVSESSION_NAME(__float2, )(float x_) { return DEVSESSION_ROUNDED(x_, _rn); }
inline DEVSESSION_ONE DEVSESSION_NAME(__double2, )(double x_) { return DEVSESSION_ROUNDED(x_, _rn); }
inline float DEVSESSION_NAME(__, 2float)(DEVSESSION_ONE x_) { return DEVSESSION_VALUE(x_); }
inline short DEVSESSION_NAME(__, _as_short)(DEVSESSION_ONE x_) { return DEVSESSION_RAW_ONE(x_).x; }
inline unsigned short DEVSESSION_NAME(__, _as_ushort)(DEVSESSION_ONE x_) { return DEVSESSION_RAW_ONE(x_).x; }
inline DEVSESSION_ONE DEVSESSION_NAME(__short_as_, )(short x_) { return __builtin_bit_cast(DEVSESSION_ONE, x_); }
inline DEVSESSION_ONE DEVSESSION_NAME(__ushort_as_, )(unsigned short x_) { return DEVSESSION_RAW_ONE{x_}; }

// Making pairs and taking them apart.
inline DEVSESSION_TWO DEVSESSION_NAME(make_, 2)(DEVSESSION_ONE x_, DEVSESSION_ONE y_) { return {x_, y_}; }
inline DEVSESSION_TWO DEVSESSION_NAME(__halves2, 2)(DEVSESSION_ONE x_, DEVSESSION_ONE y_) { return {x_, y_}; }
inline DEVSESSION_TWO DEVSESSION_NAME(__floats2, 2_rn)(float x_, float y_) {
    return {DEVSESSION_ROUNDED(x_, _rn), DEVSESSION_ROUNDED(y_, _rn)};
}
inline DEVSESSION_TWO DEVSESSION_NAME(__float2, 2_rn)(float x_) { return DEVSESSION_NAME(__floats2, 2_rn)(x_, x_); }
inline DEVSESSION_TWO DEVSESSION_NAME(__float22, 2_rn)(float2 x_) {
    return DEVSESSION_NAME(__floats2, 2_rn)(x_.x, x_.y);
}
inline float2 DEVSESSION_NAME(__, 22float2)(DEVSESSION_TWO x_) {
    return {DEVSESSION_VALUE(x_.x), DEVSESSION_VALUE(x_.y)};
}
inline DEVSESSION_TWO __lowhigh2highlow(DEVSESSION_TWO x_) { return {x_.y, x_.x}; }
#define DEVSESSION_SIDE(side, member)                                                                       \
    inline float side##2float(DEVSESSION_TWO x_) { return DEVSESSION_VALUE(x_.member); }                    \
    inline DEVSESSION_ONE DEVSESSION_NAME(side##2, )(DEVSESSION_TWO x_) { return x_.member; }               \
    inline DEVSESSION_TWO DEVSESSION_NAME(side##2, 2)(DEVSESSION_TWO x_) { return {x_.member, x_.member}; } \
    inline DEVSESSION_TWO DEVSESSION_NAME(side##s2, 2)(DEVSESSION_TWO x_, DEVSESSION_TWO y_) {              \
        return {x_.member, y_.member};                                                                      \
    }
DEVSESSION_SIDE(__low, x) DEVSESSION_SIDE(__high, y)

// These are templates, so that a source's own fallback for an older GPU takes their place.
#define DEVSESSION_WEAK template <int = 0> inline

// Arithmetic and maths: each has a name for one value and a name for a pair.
#define DEVSESSION_UNARY(one, two, formula)            \
    DEVSESSION_WEAK DEVSESSION_ONE one(DEVSESSION_ONE first_) { \
        const double x_ = DEVSESSION_VALUE(first_);    \
        return DEVSESSION_ROUNDED(formula, _rn);       \
    }                                                  \
    DEVSESSION_WEAK DEVSESSION_TWO two(DEVSESSION_TWO x_) { return {one(x_.x), one(x_.y)}; }
#define DEVSESSION_BINARY(one, two, formula)                                        \
    DEVSESSION_WEAK DEVSESSION_ONE one(DEVSESSION_ONE first_, DEVSESSION_ONE second_) {      \
        const double x_ = DEVSESSION_VALUE(first_), y_ = DEVSESSION_VALUE(second_); \
        return DEVSESSION_ROUNDED(formula, _rn);                                    \
    }                                                                               \
    DEVSESSION_WEAK DEVSESSION_TWO two(DEVSESSION_TWO x_, DEVSESSION_TWO y_) { return {one(x_.x, y_.x), one(x_.y, y_.y)}; }
#define DEVSESSION_FUSED(suffix, formula)                                                                        \
    DEVSESSION_WEAK DEVSESSION_ONE __hfma##suffix(DEVSESSION_ONE first_, DEVSESSION_ONE second_, DEVSESSION_ONE third_) { \
        const double x_ = devsession_cpu::fused_(DEVSESSION_VALUE(first_), DEVSESSION_VALUE(second_),            \
                                                 DEVSESSION_VALUE(third_));                                      \
        return DEVSESSION_ROUNDED(formula, _rn);                                                                 \
    }                                                                                                            \
    DEVSESSION_WEAK DEVSESSION_TWO __hfma2##suffix(DEVSESSION_TWO x_, DEVSESSION_TWO y_, DEVSESSION_TWO z_) {             \
        return {__hfma##suffix(x_.x, y_.x, z_.x), __hfma##suffix(x_.y, y_.y, z_.y)};                             \
    }
#define DEVSESSION_SATURATED(value) ((value) > 1 ? 1 : (value) > 0 ? (value) : 0)
#define DEVSESSION_ARITHMETIC(name, op)                \
    DEVSESSION_BINARY(name, name##2, x_ op y_)         \
    DEVSESSION_BINARY(name##_rn, name##2_rn, x_ op y_) \
    DEVSESSION_BINARY(name##_sat, name##2_sat, DEVSESSION_SATURATED(x_ op y_))
#define DEVSESSION_EXTREME(name, pick)             \
    DEVSESSION_BINARY(name, name##2, pick(x_, y_)) \
    DEVSESSION_BINARY(name##_nan, name##2_nan, x_ != x_ || y_ != y_ ? x_ + y_ : pick(x_, y_))
#define DEVSESSION_MATHS(name) DEVSESSION_UNARY(h##name, h2##name, (name)(x_))
DEVSESSION_ARITHMETIC(__hadd, +) DEVSESSION_ARITHMETIC(__hsub, -) DEVSESSION_ARITHMETIC(__hmul, *)
DEVSESSION_BINARY(__hdiv, __h2div, x_ / y_)
DEVSESSION_FUSED(, x_) DEVSESSION_FUSED(_sat, DEVSESSION_SATURATED(x_)) DEVSESSION_FUSED(_relu, x_ <= 0 ? 0 : x_)
DEVSESSION_EXTREME(__hmin, (fmin)) DEVSESSION_EXTREME(__hmax, (fmax))
DEVSESSION_UNARY(__hneg, __hneg2, -x_) DEVSESSION_UNARY(__habs, __habs2, __builtin_fabs(x_))
DEVSESSION_UNARY(hrcp, h2rcp, 1 / x_) DEVSESSION_UNARY(htanh_approx, h2tanh_approx, __builtin_tanh(x_))
DEVSESSION_MATHS(ceil) DEVSESSION_MATHS(floor) DEVSESSION_MATHS(rint) DEVSESSION_MATHS(trunc)
DEVSESSION_MATHS(sqrt) DEVSESSION_MATHS(rsqrt) DEVSESSION_MATHS(sin) DEVSESSION_MATHS(cos) DEVSESSION_MATHS(tanh)
DEVSESSION_MATHS(exp) DEVSESSION_MATHS(exp2) DEVSESSION_MATHS(exp10)
DEVSESSION_MATHS(log) DEVSESSION_MATHS(log2) DEVSESSION_MATHS(log10)
// The pairs are complex numbers here.
DEVSESSION_WEAK DEVSESSION_TWO __hcmadd(DEVSESSION_TWO x_, DEVSESSION_TWO y_, DEVSESSION_TWO z_) {
    return __hfma2({__hneg(x_.y), x_.y}, {y_.y, y_.x}, __hfma2({x_.x, x_.x}, y_, z_));
}

// Comparisons. Those that end in `u` also hold if either side is NaN.
#define DEVSESSION_COMPARE(name, holds)                                                                          \
    DEVSESSION_WEAK bool __h##name(DEVSESSION_ONE first_, DEVSESSION_ONE second_) {                                       \
        const float x_ = DEVSESSION_VALUE(first_), y_ = DEVSESSION_VALUE(second_);                               \
        return holds;                                                                                            \
    }                                                                                                            \
    DEVSESSION_WEAK unsigned __h##name##2_mask(DEVSESSION_TWO x_, DEVSESSION_TWO y_) {                                    \
        return __h##name(x_.x, y_.x) * 0xffffu | __h##name(x_.y, y_.y) * 0xffff0000u;                            \
    }                                                                                                            \
    DEVSESSION_WEAK bool __hb##name##2(DEVSESSION_TWO x_, DEVSESSION_TWO y_) { return __h##name##2_mask(x_, y_) == ~0u; } \
    DEVSESSION_WEAK DEVSESSION_TWO __h##name##2(DEVSESSION_TWO x_, DEVSESSION_TWO y_) {                                   \
        return DEVSESSION_NAME(__floats2, 2_rn)(__h##name(x_.x, y_.x), __h##name(x_.y, y_.y));                   \
    }
DEVSESSION_COMPARE(eq, x_ == y_) DEVSESSION_COMPARE(equ, !(x_ < y_ || x_ > y_))
DEVSESSION_COMPARE(ne, x_ < y_ || x_ > y_) DEVSESSION_COMPARE(neu, x_ != y_)
DEVSESSION_COMPARE(lt, x_ < y_) DEVSESSION_COMPARE(ltu, !(x_ >= y_))
DEVSESSION_COMPARE(le, x_ <= y_) DEVSESSION_COMPARE(leu, !(x_ > y_))
DEVSESSION_COMPARE(gt, x_ > y_) DEVSESSION_COMPARE(gtu, !(x_ <= y_))
DEVSESSION_COMPARE(ge, x_ >= y_) DEVSESSION_COMPARE(geu, !(x_ < y_))
DEVSESSION_WEAK bool __hisnan(DEVSESSION_ONE x_) { return __hneu(x_, x_); }
DEVSESSION_WEAK DEVSESSION_TWO __hisnan2(DEVSESSION_TWO x_) { return __hneu2(x_, x_); }
DEVSESSION_WEAK int __hisinf(DEVSESSION_ONE x_) { return __builtin_isinf_sign(DEVSESSION_VALUE(x_)); }

// Operators. Two pairs compare as true if both of their halves do.
#define DEVSESSION_OPERATOR(Type, op, name)                                          \
    DEVSESSION_WEAK Type operator op(const Type& x_, const Type& y_) { return name(x_, y_); } \
    DEVSESSION_WEAK Type& operator op##=(Type& x_, const Type& y_) { return x_ = name(x_, y_); }
#define DEVSESSION_STEP(Type, op, unit)                              \
    DEVSESSION_WEAK Type& operator op##op(Type& x_) { return x_ op##= unit; } \
    DEVSESSION_WEAK Type operator op##op(Type& x_, int) {                     \
        const Type old_ = x_;                                        \
        return op##op x_, old_;                                      \
    }
#define DEVSESSION_RELATION(Type, op, name) \
    DEVSESSION_WEAK bool operator op(const Type& x_, const Type& y_) { return name(x_, y_); }
#define DEVSESSION_OPERATORS(Type, two, both, divide, unit)                                    \
    DEVSESSION_OPERATOR(Type, +, __hadd##two) DEVSESSION_OPERATOR(Type, -, __hsub##two)        \
    DEVSESSION_OPERATOR(Type, *, __hmul##two) DEVSESSION_OPERATOR(Type, /, divide)             \
    DEVSESSION_STEP(Type, +, unit) DEVSESSION_STEP(Type, -, unit)                              \
    DEVSESSION_WEAK Type operator+(const Type& x_) { return x_; }                                       \
    DEVSESSION_WEAK Type operator-(const Type& x_) { return __hneg##two(x_); }                          \
    DEVSESSION_RELATION(Type, ==, both##eq##two) DEVSESSION_RELATION(Type, !=, both##neu##two) \
    DEVSESSION_RELATION(Type, <, both##lt##two) DEVSESSION_RELATION(Type, <=, both##le##two)   \
    DEVSESSION_RELATION(Type, >, both##gt##two) DEVSESSION_RELATION(Type, >=, both##ge##two)
#ifdef DEVSESSION_OPERATORS_OF_ONE
DEVSESSION_OPERATORS(DEVSESSION_ONE, , __h, __hdiv, DEVSESSION_NAME(__float2, )(1))
#endif
#ifdef DEVSESSION_OPERATORS_OF_TWO
DEVSESSION_OPERATORS(DEVSESSION_TWO, 2, __hb, __h2div, DEVSESSION_NAME(__float2, 2_rn)(1))
#endif

// Shuffles and atomics, on an integer of the same size.
#define DEVSESSION_SHUFFLE(name, Type, Raw, Bits, Lane)                                  \
    DEVSESSION_WEAK Type name(unsigned mask_, Type x_, Lane lane_, int width_ = 32) {             \
        const Bits got_ = name(mask_, __builtin_bit_cast(Bits, Raw(x_)), lane_, width_); \
        return __builtin_bit_cast(Raw, got_);                                            \
    }
#define DEVSESSION_SHARING(Type, Raw, Bits, add)                                                                         \
    DEVSESSION_SHUFFLE(__shfl_sync, Type, Raw, Bits, int)                                                                \
    DEVSESSION_SHUFFLE(__shfl_up_sync, Type, Raw, Bits, unsigned)                                                        \
    DEVSESSION_SHUFFLE(__shfl_down_sync, Type, Raw, Bits, unsigned)                                                      \
    DEVSESSION_SHUFFLE(__shfl_xor_sync, Type, Raw, Bits, int)                                                            \
    template <int = 0> DEVSESSION_INLINED Type atomicAdd(Type* place_, Type x_) {                                                                       \
        return devsession_cpu::update<Raw>((Raw*)place_, x_, [](Raw old_, Raw more_) { return Raw(add(old_, more_)); }); \
    }
DEVSESSION_SHARING(DEVSESSION_ONE, DEVSESSION_RAW_ONE, unsigned short, __hadd)
DEVSESSION_SHARING(DEVSESSION_TWO, DEVSESSION_RAW_TWO, unsigned, __hadd2)

#undef DEVSESSION_ONE
#undef DEVSESSION_TWO
#undef DEVSESSION_RAW_ONE
#undef DEVSESSION_RAW_TWO
#undef DEVSESSION_OTHER
#undef DEVSESSION_NAME
#undef DEVSESSION_FRACTION
#undef DEVSESSION_CONVERSIONS
#undef DEVSESSION_OPERATORS_OF_ONE
#undef DEVSESSION_OPERATORS_OF_TWO
#undef DEVSESSION_VALUE
#undef DEVSESSION_ROUNDED
#undef DEVSESSION_FROM
#undef DEVSESSION_TO
#undef DEVSESSION_BOTH_WAYS
#undef DEVSESSION_MODE
#undef DEVSESSION_SIDE
#undef DEVSESSION_UNARY
#undef DEVSESSION_BINARY
#undef DEVSESSION_FUSED
#undef DEVSESSION_SATURATED
#undef DEVSESSION_ARITHMETIC
#undef DEVSESSION_EXTREME
#undef DEVSESSION_MATHS
#undef DEVSESSION_COMPARE
#undef DEVSESSION_OPERATOR
#undef DEVSESSION_STEP
#undef DEVSESSION_RELATION
#undef DEVSESSION_OPERATORS
#undef DEVSESSION_SHUFFLE
#undef DEVSESSION_SHARING
#undef DEVSESSION_WEAK
