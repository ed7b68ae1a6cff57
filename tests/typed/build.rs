//! Generates the modules. The suite runs this again, under each compiler.

use devsession::build::Kernels;
use devsession::{CompileOptions, Result};

pub(crate) fn main() -> Result<()> {
    let instances = [
        "scale<float>",
        "scale<int>",
        "scale<long>",
        "scale<long long>",
        "scale<size_t>",
        "scale<bool>",
        "scale<unsigned char>",
        "add<-1>",
        "add<7>",
        "convert<float, int, true>",
        "convert<int, double, false>",
        "widen<short>",
        "widen<float>",
        "swap_pairs<float>",
        "swap_pairs<unsigned char>",
        "apply<Twice>",
        "apply<ops::Negate>",
        "count<int, float>",
    ];
    let templates = instances.into_iter().fold(CompileOptions::new(), CompileOptions::instance);
    let headers = CompileOptions::new()
        .include_dir("kernels/include")
        .header("given.cuh", "constexpr int given = 5;")
        .define("GREETING", r#""\"}; \\ {0}""#)
        .link("kernels/linked.cu");

    Kernels::new("../../kernels/wrappers.cu")
        .architecture("sm_80")
        .architecture("sm_90")
        .generate()?;
    Kernels::new("kernels/twenty.cu").architecture("sm_90").generate()?;
    Kernels::new("kernels/templates.cu").options(templates).generate()?;
    Kernels::new("kernels/headers.cu").options(headers).architecture("compute_80").generate()?;
    Kernels::new("kernels/odd-names.cu").name("names").generate()?;
    Kernels::new("kernels/layouts.cu").generate()?;
    Kernels::new("kernels/parameters.cu").generate()
}
