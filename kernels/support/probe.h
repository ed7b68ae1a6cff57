// Turns the types of a kernel's parameters, or of a variable, into rows of three integers, which
// end up as comments in PTX or as data in an object file. src/source/signature.rs reads them.
#pragma once

struct CUtensorMap_st;
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
namespace devsession {
template <class Value> struct Arena;
}

namespace devsession_probe {

typedef unsigned long long Code;
enum Kind { unknown, nothing, boolean, signed_, unsigned_, integer, real, half, pointer, record, arena, bfloat };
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

// The second parameter only puts off the work for each built-in type until it is asked about.
template <class T, class = void> struct Shape : Other<T> {};
template <> struct Shape<void> {
    static const Code code = nothing;
    typedef void target;
};
template <Kind K, Code Lanes> struct Small {
    static const Code code = K | Lanes << 8 | 2 << 16 | 2 * Lanes << 24;
    typedef void target;
};
template <> struct Shape<__half> : Small<half, 1> {};
template <> struct Shape<__half2> : Small<half, 2> {};
template <> struct Shape<__nv_bfloat16> : Small<bfloat, 1> {};
template <> struct Shape<__nv_bfloat162> : Small<bfloat, 2> {};
template <class T> struct Shape<T*> : Sized<T*, pointer, 0, T> {};
template <class T> struct Shape<T&> : Shape<T*> {};
template <class T> struct Shape<T* __restrict__> : Shape<T*> {};
template <class T> struct Shape<devsession::Arena<T> > : Sized<T*, arena, 0, T> {};
template <class T> struct Shape<volatile T> : Shape<T> {};
template <class T> struct Shape<const T> : Shape<T> { static const Code code = Shape<T>::code | is_const; };
template <class T> struct Shape<const volatile T> : Shape<const T> {};

template <class T, size_t N> struct Array {
    static const Code inner = Shape<T>::code;
    static const Code lane = (inner & 15) == record ? 0 : (inner >> 16 & 255) ? inner >> 16 & 255 : sizeof(T);
    static const Code code = (inner & 0xffff) | lane << 16 | Code(sizeof(T) * N) << 24;
    typedef typename Shape<T>::target target;
};
template <class T, size_t N> struct Shape<T[N]> : Array<T, N> {};
template <class T, size_t N> struct Shape<const T[N]> : Array<const T, N> {};
template <class T, size_t N> struct Shape<volatile T[N]> : Array<T, N> {};
template <class T, size_t N> struct Shape<const volatile T[N]> : Array<const T, N> {};

#define DEVSESSION_SHAPE(type, kind, lane) template <class Void> struct Shape<type, Void> : Sized<type, kind, lane, Void> {};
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
// The host has a tensor map only as its words.
template <class Void> struct Shape<CUtensorMap_st, Void> : Shape<unsigned long long[16], void> {};
#undef DEVSESSION_SHAPES
#undef DEVSESSION_SHAPE

template <Code, Code, Code> struct Row {};
template <class...> struct Rows {};
template <Code> struct Number;
template <class...> struct Void { typedef void type; };
template <class T> struct Innermost { typedef T type; };
template <class T, size_t N> struct Innermost<T[N]> : Innermost<T> {};

// What stands in for the parameters of a host constructor.
struct Host;

// A friend of every class, so that it can name private fields and reach private bases.
// `DEVSESSION_RECORD` specialises `Fields` for each class's own list.
struct Access {
    template <Code N> struct Fields;
};

// The rows of these lists for `T`. A list has none unless it is that of `T` or of one of its bases.
template <class T, Code... N> using Lists = Rows<typename decltype(Access::Fields<N>::of((T*)0))::rows...>;
struct Unlisted { typedef Rows<> rows; };
template <class Which, class T> struct Chosen : Unlisted {};
template <Code N, class T> struct Chosen<Number<N>, T> { typedef Lists<T, N> rows; };

// A class names its own list or, if it has bases, `Derived`: every list is then tried.
struct Derived;
template <class T, class = void> struct Listed : Unlisted {};
template <class T>
struct Listed<T, typename Void<typename T::devsession_record>::type> : Chosen<typename T::devsession_record, T> {};

// The class that declares a method.
template <class Method> struct Declarer;
template <class Class> struct Declarer<void (Class::*)()> { typedef Class type; };

// A field's type, if its name leads to the same field in a class and in its base.
template <class InWhole, class InBase> struct Unhidden {};
template <class T, class Class> struct Unhidden<T Class::*, T Class::*> { typedef T type; };

// For a class, each list's number from 1 and its fields, and at last a 0 with the class's size. For other
// types, nothing.
template <class T, bool = (Shape<T>::code & 15) == record> struct Record { typedef Rows<> rows; };
template <class T> struct Record<T, true> {
    typedef typename Innermost<T>::type Class;
    typedef Rows<typename Listed<Class>::rows, Row<0, sizeof(Class), 0> > rows;
};
template <Code Offset, class T> using Field = Rows<Row<Offset, Shape<T>::code, Shape<typename Shape<T>::target>::code>, typename Record<T>::rows>;

template <class T, class First = typename Shape<T>::target, class Second = typename Shape<First>::target>
struct Type {
    typedef Rows<Row<Shape<T>::code, Shape<First>::code, Shape<Second>::code>, typename Record<T>::rows,
                 typename Record<First>::rows, typename Record<Second>::rows> rows;
};

// Each starts with a row of its number, how many types follow, and a variable's size or a kernel's bound on threads.
template <Code N, Code Bound, class Function> struct Kernel;
template <Code N, Code Bound, class... T>
struct Kernel<N, Bound, void(T...)> : Rows<Row<N, sizeof...(T), Bound>, typename Type<T>::rows...> {};
template <Code N, class T> struct Variable : Rows<Row<N, 1, sizeof(T)>, typename Type<typename Innermost<T>::type>::rows> {};

#ifdef DEVSESSION_CPU
template <size_t N> struct Table { Code codes[3 * N]; };
template <Code A, Code B, Code C> constexpr size_t count(Row<A, B, C>) { return 1; }
template <class... T> constexpr size_t count(Rows<T...>) {
    size_t sum = 0;
    const size_t parts[] = {0, count(T())...};
    for (size_t part : parts) sum += part;
    return sum;
}
template <Code A, Code B, Code C> constexpr int put(Code*& to, Row<A, B, C>) { return *to++ = A, *to++ = B, *to++ = C, 0; }
template <class... T> constexpr int put(Code*& to, Rows<T...>) {
    const int parts[] = {0, put(to, T())...};
    return parts[0];
}
template <class T> constexpr auto table() {
    Table<count(T())> table{};
    Code* to = table.codes;
    put(to, T());
    return table;
}
struct Export { const volatile void* address; };
#else
template <Code A, Code B, Code C> __device__ __forceinline__ int put(Row<A, B, C>) {
    asm volatile("// devsession %0 %1 %2" ::"n"(A), "n"(B), "n"(C));
    return 0;
}
template <class... T> __device__ __forceinline__ int put(Rows<T...>) {
    const int parts[] = {0, put(T())...};
    return parts[0];
}
#endif

} // namespace devsession_probe

// The user's macros are in force where the names below are used, hence the long ones.
template <devsession_probe::Code N, devsession_probe::Code Bound, class T>
using devsession_kernel = devsession_probe::Kernel<N, Bound, T>;
template <devsession_probe::Code N, class T> using devsession_variable = devsession_probe::Variable<N, T>;
template <devsession_probe::Code N> using devsession_number = devsession_probe::Number<N>;
typedef devsession_probe::Host devsession_host;
typedef devsession_probe::Access devsession_access;
typedef devsession_probe::Derived devsession_derived;

// The name is unqualified in the offset, since NVRTC 13 leaves out a named base's own offset.
#define DEVSESSION_FIELD(name)                                                                        \
    Field<DEVSESSION_OFFSET(devsession_class, name),                                                  \
          typename Unhidden<decltype(&devsession_whole::name), decltype(&devsession_base::name)>::type>
// `of` picks `Of` only if the list's class is the whole or a base of it, and every field can be named. The
// cast leaves out a virtual base, whose fields have no fixed offsets. `of` tries the offsets in the base
// alone, since g++ would not pass a private base there.
#define DEVSESSION_RECORD(number, ...)                                                                \
    namespace devsession_probe {                                                                      \
    template <> struct Access::Fields<number> {                                                       \
        template <class devsession_whole, class devsession_base, class devsession_class = devsession_whole> \
        struct Of { typedef Rows<Row<number + 1, 0, 0>, __VA_ARGS__> rows; };                         \
        template <class devsession_whole,                                                             \
                  class Method = decltype(&devsession_whole::devsession_list_##number),               \
                  class devsession_base = typename Declarer<Method>::type,                            \
                  class devsession_class = devsession_base,                                           \
                  class = Void<decltype((devsession_whole*)(devsession_base*)0), __VA_ARGS__> >       \
        __device__ static Of<devsession_whole, devsession_base> of(devsession_whole*);                \
        __device__ static Unlisted of(const volatile void*);                                          \
    };                                                                                                \
    }
#define DEVSESSION_DERIVED(...)                                                                       \
    namespace devsession_probe {                                                                      \
    template <class devsession_class> struct Chosen<Derived, devsession_class> {                      \
        typedef Lists<devsession_class, __VA_ARGS__> rows;                                            \
    };                                                                                                \
    }

#ifdef DEVSESSION_CPU
template <class T> constexpr auto devsession_table = devsession_probe::table<T>();
typedef devsession_probe::Export devsession_export;
#define DEVSESSION_KERNEL(number, bound, ...)                                                         \
    DEVSESSION_KEPT static constexpr auto devsession_rows = ::devsession_table<::devsession_kernel<number, bound, __VA_ARGS__>>; \
    DEVSESSION_KEPT static constexpr auto devsession_entry = ::devsession_entry_of<__VA_ARGS__>;
#define DEVSESSION_VARIABLE(number, name)                                                             \
    extern "C" const auto devsession_rows_##number = devsession_table<devsession_variable<number, decltype(name)>>; \
    extern "C" DEVSESSION_KEPT const devsession_export devsession_address_##number = {__builtin_addressof(name)};
#define DEVSESSION_INSTANCE(number, ...) extern "C" const auto devsession_instance_##number = &__VA_ARGS__;
#define DEVSESSION_LIST_BEGIN
#define DEVSESSION_LIST_END
#else
template <class T> __device__ __forceinline__ void devsession_put() { devsession_probe::put(T()); }
#define DEVSESSION_KERNEL(number, bound, ...) ::devsession_put<::devsession_kernel<number, bound, __VA_ARGS__>>();
#define DEVSESSION_VARIABLE(number, name) devsession_put<devsession_variable<number, decltype(name)>>();
#define DEVSESSION_INSTANCE(number, ...) if (false) (void)&__VA_ARGS__;
#define DEVSESSION_LIST_BEGIN extern "C" __global__ void devsession_list() {
#define DEVSESSION_LIST_END }
#endif
