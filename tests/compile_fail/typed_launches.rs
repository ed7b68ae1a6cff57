use devsession::{Grid, Result, Session};
use typed_kernels::{layouts, parameters::Parameters, templates::Templates, wrappers::Wrappers};

fn main() -> Result<()> {
    let (session, grid) = (Session::new()?, Grid::new(1, 1));
    let kernels = Wrappers::load(&session)?;
    let (mut ints, mut floats) = (session.zeros::<i32>(1)?, session.zeros::<f32>(1)?);
    unsafe {
        kernels.add5(&session, grid, &mut ints)?;
        kernels.add5(&session, grid, &mut floats, 1)?;
        kernels.add5(&session, grid, &mut vec![0], 1)?;
        kernels.add5(&session, grid, &ints, 1)?;
        kernels.add5(&session, grid, &mut ints, 1.0)?;
        Parameters::load(&session)?.weigh(&session, grid, &mut floats, &ints, &[0f32], 1)?;
        Templates::load(&session)?.scale(&session, grid, &mut session.zeros::<i16>(1)?, 1i16, 1)?;
        layouts::Layouts::load(&session)?.make_row(&session, grid, &mut session.zeros::<layouts::Tree>(1)?)?;
    }
    Ok(())
}
