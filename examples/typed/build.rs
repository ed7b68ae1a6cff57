use devsession::build::Kernels;

fn main() -> devsession::Result<()> {
    Kernels::new("kernels/wrappers.cu").architecture("sm_80").architecture("sm_90").generate()
}
