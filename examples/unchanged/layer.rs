//! The layer of `devsession run` as a shared library.

devsession::export_layer!();
