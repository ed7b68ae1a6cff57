//! `__device__` and `__constant__` variables.

use crate::support::*;
use devsession::{DevicePtr, Grid, Session, element};

const SOURCE: &str = "
    struct Settings { int scale; double offset; };
    __device__ int total = 7;
    __constant__ float weights[2][3] = {{1, 2, 3}, {4, 5, 6}};
    __device__ const int fixed[2] = {8, 9};
    __device__ int* target;
    namespace tuning { __constant__ Settings settings; }
    static __device__ short unused;
    __global__ void apply() { total += weights[1][2] * tuning::settings.scale + fixed[total % 2]; *target = total; }";

element! { struct Settings { scale: i32, offset: f64 } }

#[test]
fn variables_are_read_and_written_whole_and_in_part() -> Outcome {
    let session = Session::new()?;
    let (module, out) = (session.compile(SOURCE)?, session.zeros::<i32>(2)?);
    session.write(module.symbol::<f32>("weights")?.slice(4..)?, &[50.0, 60.0])?;
    session.set(module.symbol("tuning::settings")?, 0, Settings { scale: 2, offset: 0.0 })?;
    session.store_address(module.symbol::<DevicePtr<i32>>("target")?, out.slice(1..)?)?;
    unsafe { session.launch(&module.kernel("apply")?, Grid::new(1, 1), ()) }?;
    assert_eq!(session.download(&out)?, [0, 136]);
    assert_eq!(session.download(module.symbol::<u8>("total")?)?, [136, 0, 0, 0]);
    assert_eq!(
        session.download(module.symbol::<[f32; 3]>("weights")?)?,
        [[1.0, 2.0, 3.0], [4.0, 50.0, 60.0]]
    );
    let second = session.compile(SOURCE)?;
    assert_eq!(session.get(second.symbol::<i32>("total")?, 0)?, 7);
    assert_eq!(session.stats()?.live_buffers, 1);
    Ok(())
}

#[test]
fn misuses_of_a_variable_are_refused() -> Outcome {
    let session = Session::new()?;
    let module = session.compile(SOURCE)?;
    let (total, fixed) = (module.symbol::<i32>("total")?, module.symbol::<i32>("fixed")?);
    assert_error!(
        module.symbol::<i32>("nothing"),
        UnknownSymbol,
        "`target`, `total`, `tuning::settings`"
    );
    assert_error!(module.symbol::<f32>("total"), SymbolType, "i32", "f32");
    assert_error!(module.symbol::<DevicePtr<f32>>("target"), SymbolType);
    assert_error!(session.write(total, &[1, 2]), LengthMismatch, "variable `total` holds 1");
    assert_error!(session.get(total, 1), OutOfBounds);
    assert_error!(session.free(total), NotOwner, "variable `total`");
    assert_error!(session.set(fixed, 0, 1), ReadOnly, "`fixed`");
    assert_eq!((session.get(total, 0)?, session.download(fixed)?), (7, vec![8, 9]));
    drop(module);
    assert_error!(session.get(total, 0), Freed);
    Ok(())
}
