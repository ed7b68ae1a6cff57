// Makes the compiler describe the types that kernels and variables use, for typed kernels.
//
// Each fact is the template argument of a function that does nothing, so it reaches the compiler's output as a
// mangled name, which NVRTC, g++ and clang all spell alike. A fact's function takes the address of the fact for
// each class or enum that it mentions, so types that point to each other end the search by themselves.
// src/build/facts.rs reads them.
#pragma once

#ifdef DEVSESSION_CPU
#define DEVSESSION_FACT __noinline__ __attribute__((__no_icf__))
#define DEVSESSION_MENTION(...) asm volatile("" ::"r"((void (*)()) & ::devsession_fact<__VA_ARGS__>))
#define DEVSESSION_DESCRIBE(...) \
    DEVSESSION_KEPT static constexpr void (*devsession_about)() = &::devsession_fact<__VA_ARGS__>;
#else
#define DEVSESSION_FACT __noinline__
#define DEVSESSION_MENTION(...) asm volatile("" ::"l"((void (*)()) & ::devsession_fact<__VA_ARGS__>))
#define DEVSESSION_DESCRIBE(...) DEVSESSION_MENTION(__VA_ARGS__);
#endif

template <class Fact> __device__ DEVSESSION_FACT void devsession_fact();

namespace devsession_probe {

// The nodes of a fact, beside `Number`.
template <class T, Code> struct Leaf;
template <class...> struct Const;
template <class...> struct Pointer;
template <class...> struct InArena;
template <class...> struct Repeated;
template <class...> struct List;
template <class...> struct AboutKernel;
template <class...> struct AboutVariable;
template <class...> struct AboutClass;
template <class...> struct AboutEnum;

template <class T> struct Tree { typedef Leaf<T, Shape<T>::code> type; };
template <class T> using TreeOf = typename Tree<T>::type;
template <class T> struct Tree<T*> { typedef Pointer<TreeOf<T> > type; };
template <class T> struct Tree<T&> : Tree<T*> {};
template <class T> struct Tree<T* __restrict__> : Tree<T*> {};
template <class T> struct Tree<devsession::Arena<T> > { typedef InArena<TreeOf<T> > type; };
template <class T> struct Tree<volatile T> : Tree<T> {};
template <class T> struct Tree<const T> { typedef Const<TreeOf<T> > type; };
template <class T> struct Tree<const volatile T> : Tree<const T> {};
template <class T, size_t N> struct Tree<T[N]> { typedef Repeated<TreeOf<T>, Number<N> > type; };
template <class T, size_t N> struct Tree<const T[N]> { typedef Const<TreeOf<T[N]> > type; };
template <class T, size_t N> struct Tree<volatile T[N]> : Tree<T[N]> {};
template <class T, size_t N> struct Tree<const volatile T[N]> : Tree<const T[N]> {};

// A field that keeps its type beside its rows, and each list of a class as its number and its fields.
template <Code Offset, class T> struct Member : Field<Offset, T> {};
template <class> struct Members { typedef List<> type; };
template <Code N, Code... Offset, class... T> struct Members<Rows<Row<N, 0, 0>, Member<Offset, T>...> > {
    typedef List<Number<N - 1>, List<Number<Offset>, TreeOf<T> >...> type;
};
template <class T, class> struct ClassFact;
template <class T, class... Each> struct ClassFact<T, Rows<Each...> > {
    typedef AboutClass<TreeOf<T>, typename Members<Each>::type...> type;
};

// `DEVSESSION_ENUM` specialises this for each enum's names, and `DEVSESSION_ENUMS` tries them all.
template <Code N> struct Enumerators;
template <class Enum, Enum Value> struct Enumerator { typedef Number<(Code)Value> type; };
template <class Enum> struct EnumFact;

template <class T, bool = __is_enum(T), bool = (Shape<T>::code & 15) == record> struct Definition { typedef List<> type; };
template <class T> struct Definition<T, true, false> : EnumFact<T> {};
template <class T> struct Definition<T, false, true> : ClassFact<T, typename Listed<T>::rows> {};

template <class> struct Follow {
    __device__ static int all() { return 0; }
};
template <class T, Code C> struct Follow<Leaf<T, C> > {
    __device__ static int all() {
        DEVSESSION_MENTION(typename Definition<T>::type);
        return 0;
    }
};
template <template <class...> class Node, class... Parts> struct Follow<Node<Parts...> > {
    __device__ static int all() {
        const int each[] = {0, Follow<Parts>::all()...};
        return each[0];
    }
};

template <Code N, class Function> struct KernelFact;
template <Code N, class... T> struct KernelFact<N, void(T...)> { typedef AboutKernel<Number<N>, TreeOf<T>...> type; };

} // namespace devsession_probe

template <class Fact> __device__ DEVSESSION_FACT void devsession_fact() { devsession_probe::Follow<Fact>::all(); }

template <devsession_probe::Code N, class T> using devsession_about_kernel = typename devsession_probe::KernelFact<N, T>::type;
template <devsession_probe::Code N, class T>
using devsession_about_variable =
    devsession_probe::AboutVariable<devsession_number<N>, devsession_probe::TreeOf<typename devsession_probe::Innermost<T>::type> >;

#undef DEVSESSION_FIELD
#define DEVSESSION_FIELD(name)                                                                        \
    Member<DEVSESSION_OFFSET(devsession_class, name),                                                 \
           typename Unhidden<decltype(&devsession_whole::name), decltype(&devsession_base::name)>::type>
#define DEVSESSION_ENUMERATOR(name) typename Enumerator<devsession_enum, devsession_enum::name>::type
#define DEVSESSION_ENUM(number, ...)                                                                  \
    namespace devsession_probe {                                                                      \
    template <> struct Enumerators<number> {                                                          \
        template <class devsession_enum> __device__ static List<Number<number>, __VA_ARGS__>* of(devsession_enum*); \
        __device__ static List<>* of(const void*);                                                    \
    };                                                                                                \
    }
#define DEVSESSION_ENUMS(...)                                                                         \
    namespace devsession_probe {                                                                      \
    template <class> struct Pointee;                                                                  \
    template <class T> struct Pointee<T*> { typedef T type; };                                        \
    template <class Enum, Code... N>                                                                  \
    using Tried = AboutEnum<TreeOf<Enum>, TreeOf<__underlying_type(Enum)>,                            \
                            typename Pointee<decltype(Enumerators<N>::of((Enum*)0))>::type...>;       \
    template <class Enum> struct EnumFact { typedef Tried<Enum __VA_ARGS__> type; };                  \
    }
