//! PTX, cubins and fatbins, as nvcc makes them.

use crate::support::*;
use devsession::Session;

#[test]
fn a_damaged_fatbin_is_named() -> Outcome {
    let header = |size: u64| {
        [&0xba55ed50u32.to_le_bytes()[..], &[1, 0, 16, 0], &size.to_le_bytes()].concat()
    };
    let session = Session::new()?;
    for image in
        [header(8), header(u64::MAX), [header(64), vec![0; 64]].concat(), header(0)[..9].to_vec()]
    {
        assert_error!(session.load(image), BadImage, "fatbin is truncated");
    }
    assert_error!(session.load(header(0)), BadImage, "no code");
    Ok(())
}

pub fn nvcc(source: &str, flags: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("k.cu"), folder.path().join("k.out"));
    std::fs::write(&input, source).unwrap();
    run(std::process::Command::new("nvcc")
        .args(flags.split(' '))
        .arg("-o")
        .args([&output, &input]));
    std::fs::read(output).unwrap()
}

gpu_tests! {
    fn a_static_kernel_in_a_relocatable_cubin_has_its_name() -> Outcome {
        let source = "static __device__ int bias = 7; static __global__ void k(int* out) { *out = bias++; } void run() { k<<<1, 1>>>(0); }";
        let session = Session::cuda(0)?;
        let module = session.load(nvcc(source, "-cubin -arch=native -rdc=true"))?;
        assert_eq!([stored(&session, &module, "k")?, session.get(module.symbol("bias")?, 0)?], [7, 8]);
        Ok(())
    }

    fn every_kind_loads_and_its_launches_are_checked() -> Outcome {
        use devsession::{Arg, Grid};
        let source = "__device__ int bias = 2; __device__ int zeros[9000];
            namespace a { template <unsigned N> __global__ void k(int* out, short by, float scale) {
                __shared__ int s[8000]; s[threadIdx.x] = by + zeros[by]; __syncthreads(); *out = (s[*out] + bias) * scale; } }
            template __global__ void a::k<256>(int*, short, float);";
        let kinds = [
            "-ptx -arch=native",
            "-cubin -arch=native",
            "-cubin -arch=native -rdc=true",
            "-fatbin -arch=all-major --no-compress",
            "-fatbin -arch=native -Xfatbin=-compress-all",
            "-fatbin -arch=compute_75 --compress-mode=speed",
        ];
        let (session, grid) = (Session::cuda(0)?, Grid::new(1, 1));
        let images = std::thread::scope(|scope| kinds.map(|flags| scope.spawn(move || nvcc(source, flags))).map(|built| built.join().unwrap()));
        for (flags, bytes) in kinds.iter().zip(images) {
            println!("{flags}");
            let (module, out) = (session.load(&bytes)?, session.zeros::<i32>(2)?);
            let kernel = module.kernel("a::k<256>")?;
            session.set(module.symbol("bias")?, 0, 30)?;
            unsafe { session.launch(&kernel, grid, (&out, 4i16, 2f32)) }?;
            assert_eq!(session.get(&out, 0)?, 68);
            assert_error!(unsafe { session.launch(&kernel, grid, (&out,)) }, ArgumentCount);
            assert_error!(unsafe { session.launch(&kernel, grid, (&out, 40_000, 2f32)) }, ArgumentType, "to 32767");
            assert_error!(unsafe { session.launch(&kernel, grid, (&out, 4i16, 2)) }, ArgumentType, "must be f32");
            assert_error!(unsafe { session.launch(&kernel, grid, (out.cast::<f32>()?, 4i16, 2f32)) }, ArgumentType, "pointer to i32");
            assert_error!(unsafe { session.launch(&kernel, grid, (out.cast::<i64>()?, 4i16, 2f32)) }, ArgumentType);
            assert_error!(unsafe { session.launch(&kernel, grid, (out.cast::<u8>()?, 4i16, 2f32)) }, ArgumentType);
            let address = session.device_ptr(&out)?.address();
            assert_error!(unsafe { session.launch(&kernel, grid, (address, 4i16, 2f32)) }, ArgumentType);
            session.fill(&out, 0)?;
            unsafe { session.launch(&kernel, grid, (Arg::new(&address).unchecked(), 5usize, 2f32)) }?;
            assert_eq!(session.get(&out, 0)?, 70);
            assert_error!(session.load(&bytes[..bytes.len() - 40]), BadImage);
        }
        let other = if session.load(nvcc("", "-cubin -arch=sm_75")).is_ok() { 80 } else { 75 };
        let flags = format!("-fatbin -gencode arch=compute_{other},code=sm_{other}");
        let refused = session.load(nvcc(source, &flags));
        assert_error!(refused.clone(), BadImage, format!("only [sm_{other}]"));
        let message = refused.map(drop).unwrap_err().to_string();
        let advice = message.split_once("build it with ").ok_or("no advice")?.1;
        session.load(nvcc(source, &format!("-fatbin {advice}")))?.kernel("a::k<256>")?;
        Ok(())
    }

    fn a_pointer_and_a_length_in_ptx_go_in_order_or_as_a_slice() -> Outcome {
        use devsession::{Arg, Grid};
        let ptx = ".version 8.0\n.target sm_75\n.address_size 64
            .visible .entry measure(.param .u64 .ptr .align 8 to, .param .u64 count) {
                .reg .b64 %r<2>; ld.param.u64 %r0, [to]; ld.param.u64 %r1, [count]; st.u64 [%r0], %r1; ret; }";
        let (session, grid) = (Session::cuda(0)?, Grid::new(1, 1));
        let (measure, out) = (session.load(ptx)?.kernel("measure")?, session.zeros::<u64>(3)?);
        unsafe { session.launch(&measure, grid, (Arg::slice(&out),)) }?;
        unsafe { session.launch(&measure, grid, (out.slice(1..)?, 7)) }?;
        assert_eq!(session.download(&out)?, [3, 7, 0]);
        assert_error!(unsafe { session.launch(&measure, grid, (out.len(), &out)) }, ArgumentType, "argument 1");
        assert_error!(unsafe { session.launch(&measure, grid, (&out, &out)) }, ArgumentType, "argument 2");
        assert_error!(unsafe { session.launch(&measure, grid, (out.cast::<u32>()?.slice(1..)?, 0)) }, ArgumentType, "multiple of 8");
        Ok(())
    }

    fn a_grid_wide_barrier_is_found_in_each_kind() -> Outcome {
        let session = Session::cuda(0)?;
        for flags in ["-ptx -arch=native", "-cubin -arch=native", "-fatbin -arch=all-major"] {
            crate::grids::pass_values_round(&session, &session.load(nvcc(crate::grids::ROUND, flags))?.kernel("pass")?)?;
        }
        Ok(())
    }
}
