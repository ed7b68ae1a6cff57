// Turns a kernel's or a variable's type into integers, and shows them in a symbol's name.
// `Shape::decode` in src/types/shape.rs reads them.
#pragma once

struct __half;
namespace devsession {
template <class Value> struct Arena;
}

namespace devsession_probe {

typedef unsigned long long Code;
enum Kind { unknown, nothing, boolean, signed_, unsigned_, integer, real, half, pointer, record, arena };
const Code is_const = 16;

template <Code N> struct Log2 { static const Code value = 1 + Log2<N / 2>::value; };
template <> struct Log2<1> { static const Code value = 0; };

template <class T, Kind K, Code Lane = 0, class Target = void> struct Sized {
    static const Code code = K | Log2<alignof(T)>::value << 8 | Lane << 16 | Code(sizeof(T)) << 24;
    typedef Target target;
};

// An incomplete type or a function has no size.
template <class T, class = void> struct Other {
    static const Code code = unknown;
    typedef void target;
};
template <class T> struct Other<T, decltype(void(sizeof(T)))> : Sized<T, __is_enum(T) ? integer : record> {};

template <class T> struct Shape : Other<T> {};
template <> struct Shape<void> {
    static const Code code = nothing;
    typedef void target;
};
template <> struct Shape<__half> {
    static const Code code = half | 1 << 8 | 2 << 24;
    typedef void target;
};
template <class T> struct Shape<T*> : Sized<T*, pointer, 0, T> {};
template <class T> struct Shape<T* __restrict__> : Shape<T*> {};
template <class T> struct Shape<devsession::Arena<T> > : Sized<T*, arena, 0, T> {};
template <class T> struct Shape<volatile T> : Shape<T> {};
template <class T> struct Shape<const T> : Shape<T> { static const Code code = Shape<T>::code | is_const; };
template <class T> struct Shape<const volatile T> : Shape<const T> {};

template <class T, size_t N> struct Array {
    static const Code inner = Shape<T>::code;
    static const Code lane = (inner & 15) == record ? 0 : (inner >> 16 & 255) ? inner >> 16 & 255 : sizeof(T);
    static const Code code = (inner & 0xffff) | lane << 16 | Code(sizeof(T) * N) << 24;
    typedef void target;
};
template <class T, size_t N> struct Shape<T[N]> : Array<T, N> {};
template <class T, size_t N> struct Shape<const T[N]> : Array<const T, N> {};
template <class T, size_t N> struct Shape<volatile T[N]> : Array<T, N> {};
template <class T, size_t N> struct Shape<const volatile T[N]> : Array<const T, N> {};

#define DEVSESSION_SHAPE(type, kind, lane) template <> struct Shape<type> : Sized<type, kind, lane> {};
#define DEVSESSION_SHAPES(scalar, vector, kind)       \
    DEVSESSION_SHAPE(scalar, kind, 0)                 \
    DEVSESSION_SHAPE(vector##2, kind, sizeof(scalar)) \
    DEVSESSION_SHAPE(vector##3, kind, sizeof(scalar)) \
    DEVSESSION_SHAPE(vector##4, kind, sizeof(scalar))
DEVSESSION_SHAPE(bool, boolean, 0)
DEVSESSION_SHAPE(char, integer, 0)
DEVSESSION_SHAPES(signed char, char, signed_)
DEVSESSION_SHAPES(short, short, signed_)
DEVSESSION_SHAPES(int, int, signed_)
DEVSESSION_SHAPES(long, long, signed_)
DEVSESSION_SHAPES(long long, longlong, signed_)
DEVSESSION_SHAPES(unsigned char, uchar, unsigned_)
DEVSESSION_SHAPES(unsigned short, ushort, unsigned_)
DEVSESSION_SHAPES(unsigned, uint, unsigned_)
DEVSESSION_SHAPES(unsigned long, ulong, unsigned_)
DEVSESSION_SHAPES(unsigned long long, ulonglong, unsigned_)
DEVSESSION_SHAPES(float, float, real)
DEVSESSION_SHAPES(double, double, real)
#undef DEVSESSION_SHAPES
#undef DEVSESSION_SHAPE

template <Code...> struct Codes {};

// The index, then every type's shape, then every pointee's, then every pointee's pointee's.
template <Code Index, class... T> struct List {
    typedef Codes<Index, Shape<T>::code..., Shape<typename Shape<T>::target>::code...,
                  Shape<typename Shape<typename Shape<T>::target>::target>::code...>
        devsession_codes;
};

template <Code Index, class Function> struct Kernel;
template <Code Index, class... T> struct Kernel<Index, void (*)(T...)> : List<Index, T...> {};
template <Code Index, class... T> struct Kernel<Index, void (*)(T...) noexcept> : List<Index, T...> {};

// An array variable is described by its innermost element.
template <Code Index, class T> struct Variable : List<Index, T> {};
template <Code Index, class T, size_t N> struct Variable<Index, T[N]> : Variable<Index, T> {};

} // namespace devsession_probe

// The user's macros are in force where these are named, hence the long names.
template <devsession_probe::Code Index, class T>
using devsession_kernel_codes = typename devsession_probe::Kernel<Index, T>::devsession_codes;
template <devsession_probe::Code Index, class T>
using devsession_variable_codes = typename devsession_probe::Variable<Index, T>::devsession_codes;
template <class Codes> __global__ void devsession_show() {}
