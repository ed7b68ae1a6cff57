// What the compiler's sanitizers call where C++ leaves a result open. Each is given its place first.
#pragma once

namespace devsession_cpu {
struct Place {
    const char* file;
    unsigned line, column;
};

// Each place is reported once.
inline void warn(const char* what, Place* place) {
    if (__atomic_exchange_n(&place->column, ~0u, __ATOMIC_RELAXED) != ~0u) block->warn(what, place->file, place->line);
}
} // namespace devsession_cpu

// The compilers declare these names themselves, each with its own types.
#define DEVSESSION_CHECK(name, ...)                                                       \
    void devsession_check_##name(devsession_cpu::Place*) asm("__ubsan_handle_" #name);    \
    void devsession_check_##name(devsession_cpu::Place* place) { __VA_ARGS__; }

// The processor would end the whole process for these.
DEVSESSION_CHECK(divrem_overflow, devsession_cpu::fail("an integer division by zero, or of the least integer by -1,", place->file, place->line))
DEVSESSION_CHECK(missing_return, devsession_cpu::fail("no `return` at the end of the function", place->file, place->line))

DEVSESSION_CHECK(shift_out_of_bounds, devsession_cpu::warn("this shift is by the width of its type or more; a GPU shifts every bit out, and the CPU backend may not", place))
DEVSESSION_CHECK(float_cast_overflow, devsession_cpu::warn("this number is outside the integer type that it is converted to; a GPU gives the nearest value, and the CPU backend may not", place))

// Signed integers wrap, as on a GPU.
DEVSESSION_CHECK(add_overflow) DEVSESSION_CHECK(sub_overflow) DEVSESSION_CHECK(mul_overflow) DEVSESSION_CHECK(negate_overflow)
#undef DEVSESSION_CHECK
