// Stands in for <cuComplex.h>. Products are fused where NVRTC fuses them, since that decides what
// cancels and what overflows.
#pragma once

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#define DEVSESSION_COMPLEX(Complex, Real, f)                                                            \
    inline Complex make_##Complex(Real real_, Real imaginary_) { return {real_, imaginary_}; }          \
    inline Real cuCreal##f(Complex a_) { return a_.x; }                                                 \
    inline Real cuCimag##f(Complex a_) { return a_.y; }                                                 \
    inline Complex cuConj##f(Complex a_) { return {a_.x, -a_.y}; }                                      \
    inline Complex cuCadd##f(Complex a_, Complex b_) { return {a_.x + b_.x, a_.y + b_.y}; }             \
    inline Complex cuCsub##f(Complex a_, Complex b_) { return {a_.x - b_.x, a_.y - b_.y}; }             \
    inline Complex cuCmul##f(Complex a_, Complex b_) {                                                  \
        return {fma(a_.x, b_.x, -(a_.y * b_.y)), fma(a_.y, b_.x, a_.x * b_.y)};                         \
    }                                                                                                   \
    inline Complex cuCfma##f(Complex a_, Complex b_, Complex c_) {                                      \
        return {fma(-a_.y, b_.y, fma(a_.x, b_.x, c_.x)), fma(a_.y, b_.x, fma(a_.x, b_.y, c_.y))};       \
    }                                                                                                   \
    /* Both sides are scaled first, so that the divisor's square stays in range. */                     \
    inline Complex cuCdiv##f(Complex a_, Complex b_) {                                                  \
        const Real scale_ = 1 / (fabs(b_.x) + fabs(b_.y));                                              \
        a_ = {a_.x * scale_, a_.y * scale_}, b_ = {b_.x * scale_, b_.y * scale_};                       \
        const Real inverse_ = 1 / fma(b_.x, b_.x, b_.y * b_.y);                                         \
        return {fma(a_.x, b_.x, a_.y * b_.y) * inverse_, fma(a_.y, b_.x, -(a_.x * b_.y)) * inverse_};   \
    }                                                                                                   \
    inline Real cuCabs##f(Complex a_) {                                                                 \
        const Real long_ = fmax(fabs(a_.x), fabs(a_.y)), ratio_ = fmin(fabs(a_.x), fabs(a_.y)) / long_; \
        if (long_ == 0 || !isfinite(a_.x) || !isfinite(a_.y)) return fabs(a_.x) + fabs(a_.y);           \
        return long_ * sqrt(fma(ratio_, ratio_, Real(1)));                                              \
    }
DEVSESSION_COMPLEX(cuFloatComplex, float, f)
DEVSESSION_COMPLEX(cuDoubleComplex, double, )
#undef DEVSESSION_COMPLEX

inline cuComplex make_cuComplex(float real_, float imaginary_) { return {real_, imaginary_}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex a_) { return {a_.x, a_.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex a_) { return {float(a_.x), float(a_.y)}; }
