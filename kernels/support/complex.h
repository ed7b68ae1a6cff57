// Stands in for <complex>, with what <thrust/complex.h> needs of the standard library.
#pragma once
#include <cfloat>

namespace std {
template <class> class complex;
template <class, class> class basic_ostream;
template <class, class> class basic_istream;
using ::abs; using ::atan2; using ::cos; using ::exp; using ::log; using ::sin; using ::sqrt;
} // namespace std
