//! Kernels that were generated at build time. Its doctests fail if a comment in a `.cu` file becomes one.

devsession::include_kernels!(
    pub headers,
    pub layouts,
    pub names,
    pub parameters,
    pub templates,
    pub twenty,
    pub wrappers,
);
