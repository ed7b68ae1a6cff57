// The parts of <type_traits> and <concepts> that device code uses.

namespace std {
using ::size_t;
using ::ptrdiff_t;
typedef decltype(nullptr) nullptr_t;
enum class byte : unsigned char {};

template <class T, T Value> struct integral_constant {
    static constexpr T value = Value;
    typedef T value_type;
    typedef integral_constant type;
    constexpr operator T() const { return Value; }
    constexpr T operator()() const { return Value; }
};
template <bool Value> using bool_constant = integral_constant<bool, Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;
template <class...> using void_t = void;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool Test, class T = void> using enable_if_t = typename enable_if<Test, T>::type;
template <bool, class T, class> struct conditional { typedef T type; };
template <class T, class U> struct conditional<false, T, U> { typedef U type; };
template <bool Test, class T, class U> using conditional_t = typename conditional<Test, T, U>::type;
template <class T> __device__ T&& declval() noexcept;

// A transformation gives its default, unless one of its cases matches.
#define DEVSESSION_TRANSFORM(name, ...)                            \
    template <class T> struct name { typedef __VA_ARGS__ type; };  \
    template <class T> using name##_t = typename name<T>::type;
#define DEVSESSION_CASE(name, pattern, ...) template <class T> struct name<pattern> { typedef __VA_ARGS__ type; };
#define DEVSESSION_EXACTLY(name, from, to) template <> struct name<from> { typedef to type; };
DEVSESSION_TRANSFORM(type_identity, T)
DEVSESSION_TRANSFORM(add_const, const T)
DEVSESSION_TRANSFORM(remove_const, T) DEVSESSION_CASE(remove_const, const T, T)
DEVSESSION_TRANSFORM(remove_volatile, T) DEVSESSION_CASE(remove_volatile, volatile T, T)
DEVSESSION_TRANSFORM(remove_cv, remove_const_t<remove_volatile_t<T>>)
DEVSESSION_TRANSFORM(remove_reference, T) DEVSESSION_CASE(remove_reference, T&, T) DEVSESSION_CASE(remove_reference, T&&, T)
DEVSESSION_TRANSFORM(remove_cvref, remove_cv_t<remove_reference_t<T>>)
DEVSESSION_TRANSFORM(add_pointer, remove_reference_t<T>*)
DEVSESSION_TRANSFORM(remove_pointer, T) DEVSESSION_CASE(remove_pointer, T*, T) DEVSESSION_CASE(remove_pointer, T* const, T)
DEVSESSION_CASE(remove_pointer, T* __restrict__, T) DEVSESSION_CASE(remove_pointer, T* const __restrict__, T)
DEVSESSION_TRANSFORM(remove_extent, T) DEVSESSION_CASE(remove_extent, T[], T)
template <class T, size_t N> struct remove_extent<T[N]> { typedef T type; };
DEVSESSION_TRANSFORM(underlying_type, __underlying_type(T))
template <class> struct devsession_parameter;
template <class T> struct devsession_parameter<void(T)> { typedef T type; };
DEVSESSION_TRANSFORM(decay, typename devsession_parameter<void(remove_reference_t<T>)>::type) DEVSESSION_EXACTLY(decay, void, void)

template <class T> struct make_signed;
template <class T> struct make_unsigned;
template <class T> using make_signed_t = typename make_signed<T>::type;
template <class T> using make_unsigned_t = typename make_unsigned<T>::type;
DEVSESSION_CASE(make_signed, const T, const make_signed_t<T>) DEVSESSION_EXACTLY(make_signed, char, signed char)
DEVSESSION_CASE(make_unsigned, const T, const make_unsigned_t<T>) DEVSESSION_EXACTLY(make_unsigned, char, unsigned char)
#define DEVSESSION_SIGNS(T)                                                                                  \
    DEVSESSION_EXACTLY(make_signed, signed T, signed T) DEVSESSION_EXACTLY(make_signed, unsigned T, signed T) \
    DEVSESSION_EXACTLY(make_unsigned, signed T, unsigned T) DEVSESSION_EXACTLY(make_unsigned, unsigned T, unsigned T)
DEVSESSION_SIGNS(char) DEVSESSION_SIGNS(short) DEVSESSION_SIGNS(int) DEVSESSION_SIGNS(long) DEVSESSION_SIGNS(long long)

template <class T, class... U> struct common_type { typedef decay_t<T> type; };
template <class T, class U, class... Rest>
struct common_type<T, U, Rest...> : common_type<decltype(true ? declval<T>() : declval<U>()), Rest...> {};
template <class... T> using common_type_t = typename common_type<T...>::type;
template <class F, class... T> using invoke_result_t = decltype(declval<F>()(declval<T>()...));

#define DEVSESSION_VALUE(name) template <class... T> constexpr bool name##_v = name<T...>::value;
#define DEVSESSION_TRAIT(name, ...) template <class T> struct name : bool_constant<(__VA_ARGS__)> {}; DEVSESSION_VALUE(name)
template <class, class> struct is_same : false_type {};
template <class T> struct is_same<T, T> : true_type {};
template <class T, class U> struct is_base_of : bool_constant<__is_base_of(T, U)> {};
template <class T> __device__ void devsession_take(T);
template <class T, class U, class = void> struct is_convertible : bool_constant<is_same<T, void>::value && is_same<U, void>::value> {};
template <class T, class U> struct is_convertible<T, U, decltype(devsession_take<U>(declval<T>()))> : true_type {};
template <class...> struct conjunction : true_type {};
template <class T, class... U> struct conjunction<T, U...> : conditional_t<T::value, conjunction<U...>, T> {};
template <class...> struct disjunction : false_type {};
template <class T, class... U> struct disjunction<T, U...> : conditional_t<T::value, T, disjunction<U...>> {};
DEVSESSION_VALUE(is_same) DEVSESSION_VALUE(is_base_of) DEVSESSION_VALUE(is_convertible)
DEVSESSION_VALUE(conjunction) DEVSESSION_VALUE(disjunction)

template <class T, class... U> struct devsession_among : disjunction<is_same<remove_cv_t<T>, U>...> {};
DEVSESSION_TRAIT(negation, !T::value)
DEVSESSION_TRAIT(is_void, devsession_among<T, void>::value)
DEVSESSION_TRAIT(is_floating_point, devsession_among<T, float, double, long double>::value)
DEVSESSION_TRAIT(is_integral, devsession_among<T, bool, char, signed char, unsigned char, wchar_t, char16_t, char32_t, short,
                 unsigned short, int, unsigned, long, unsigned long, long long, unsigned long long>::value)
DEVSESSION_TRAIT(is_signed, is_floating_point<T>::value || devsession_among<T, char, wchar_t, signed char, short, int, long, long long>::value)
DEVSESSION_TRAIT(is_unsigned, is_integral<T>::value && !is_signed<T>::value)
DEVSESSION_TRAIT(is_arithmetic, is_integral<T>::value || is_floating_point<T>::value)
DEVSESSION_TRAIT(is_fundamental, is_arithmetic<T>::value || devsession_among<T, void, nullptr_t>::value)
DEVSESSION_TRAIT(is_const, !is_same<T, remove_const_t<T>>::value)
DEVSESSION_TRAIT(is_volatile, !is_same<T, remove_volatile_t<T>>::value)
DEVSESSION_TRAIT(is_reference, !is_same<T, remove_reference_t<T>>::value)
DEVSESSION_TRAIT(is_pointer, !is_same<T, remove_pointer_t<T>>::value)
DEVSESSION_TRAIT(is_array, !is_same<T, remove_extent_t<T>>::value)
DEVSESSION_TRAIT(is_enum, __is_enum(T)) DEVSESSION_TRAIT(is_class, __is_class(T)) DEVSESSION_TRAIT(is_union, __is_union(T))
DEVSESSION_TRAIT(is_scalar, is_arithmetic<T>::value || is_enum<T>::value || is_pointer<T>::value)
DEVSESSION_TRAIT(is_empty, __is_empty(T)) DEVSESSION_TRAIT(is_pod, __is_pod(T)) DEVSESSION_TRAIT(is_trivial, __is_trivial(T))
DEVSESSION_TRAIT(is_trivially_copyable, __is_trivially_copyable(T)) DEVSESSION_TRAIT(is_standard_layout, __is_standard_layout(T))
template <size_t Bytes, size_t Alignment = 16> struct aligned_storage {
    struct type { alignas(Alignment) unsigned char bytes[Bytes]; };
};
template <size_t Bytes, size_t Alignment = 16> using aligned_storage_t = typename aligned_storage<Bytes, Alignment>::type;
DEVSESSION_TRAIT(is_trivially_destructible, __has_trivial_destructor(T))
DEVSESSION_TRAIT(is_default_constructible, __is_constructible(T)) DEVSESSION_TRAIT(is_copy_constructible, __is_constructible(T, const T&))
DEVSESSION_TRAIT(is_polymorphic, __is_polymorphic(T)) DEVSESSION_TRAIT(is_abstract, __is_abstract(T))
template <class T, class... U> struct is_constructible : bool_constant<__is_constructible(T, U...)> {};
DEVSESSION_VALUE(is_constructible)
#if __cplusplus >= 202002L
template <class T> concept integral = is_integral<T>::value;
template <class T> concept signed_integral = integral<T> && is_signed<T>::value;
template <class T> concept unsigned_integral = integral<T> && !signed_integral<T>;
template <class T> concept floating_point = is_floating_point<T>::value;
template <class T, class U> concept same_as = is_same<T, U>::value && is_same<U, T>::value;
template <class T, class U> concept convertible_to = is_convertible<T, U>::value;
#endif
template <class T> struct alignment_of : integral_constant<size_t, alignof(T)> {};
#undef DEVSESSION_TRAIT
#undef DEVSESSION_VALUE
#undef DEVSESSION_SIGNS
#undef DEVSESSION_EXACTLY
#undef DEVSESSION_CASE
#undef DEVSESSION_TRANSFORM
} // namespace std
