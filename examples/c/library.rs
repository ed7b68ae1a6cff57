//! The C functions as a shared library, for the tests and the benchmark.

extern crate devsession;
