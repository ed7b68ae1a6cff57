// Stands in for <cuda_fp16.h>: scalar `__half`, computed in `float`.
#pragma once

struct __half {
    _Float16 value_;
    __half() = default;
    template <class Number_, class = decltype(Number_() * 1.0)> __half(Number_ x) : value_(_Float16(double(x))) {}
    operator float() const { return value_; }
};
typedef __half half;

#define DEVSESSION_HALF(op, name)                                                        \
    inline __half operator op(__half x_, __half y_) { return float(x_) op float(y_); }   \
    inline __half& operator op##=(__half& x_, __half y_) { return x_ = x_ op y_; }       \
    inline __half name(__half x_, __half y_) { return x_ op y_; }
DEVSESSION_HALF(+, __hadd) DEVSESSION_HALF(-, __hsub) DEVSESSION_HALF(*, __hmul) DEVSESSION_HALF(/, __hdiv)
#undef DEVSESSION_HALF

inline __half __hneg(__half x_) { return -float(x_); }
inline __half __hfma(__half x_, __half y_, __half z_) { return fma(double(x_), double(y_), double(z_)); }
inline __half __float2half(float x_) { return x_; }
inline __half __float2half_rn(float x_) { return x_; }
inline float __half2float(__half x_) { return x_; }
inline unsigned short __half_as_ushort(__half x_) { return devsession_cpu::bits<unsigned short>(x_); }
inline __half __ushort_as_half(unsigned short x_) { return devsession_cpu::bits<__half>(x_); }
