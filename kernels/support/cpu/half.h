// Stands in for <cuda_fp16.h>: scalar `__half`, computed in `float`.
#pragma once

// The conversions are spelled out, because many compilers in use lack `_Float16`.
struct __half {
    unsigned short bits_;
    __half() = default;

    template <class Number_, class = decltype(Number_() * 1.0)> __half(Number_ number_) {
        const double x_ = number_, size_ = fabs(x_);
        if (size_ < 65520) {
            const int power_ = size_ < 0x1p-14 ? -14 : int(logb(size_));
            bits_ = (power_ + 14) * 1024 + int(rint(ldexp(size_, 10 - power_)));
        } else {
            bits_ = isnan(x_) ? 0x7fff : 0x7c00;
        }
        bits_ |= signbit(x_) << 15;
    }

    operator float() const {
        const int power_ = bits_ >> 10 & 31, fraction_ = bits_ & 1023;
        const float size_ = power_ == 31 ? (fraction_ ? nanf("") : __builtin_inff())
                            : power_     ? ldexpf(1024 + fraction_, power_ - 25)
                                         : ldexpf(fraction_, -24);
        return bits_ >> 15 ? -size_ : size_;
    }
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
