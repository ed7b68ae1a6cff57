//! Loads every tensor of a safetensors file to the device, and shows the progress. The `safetensors`
//! crate reads the header, and `read_file` the tensors, with little host memory whatever their size.
//!
//! `cargo run --release --example weights -- [FILE]`; without a file it makes one.

use anyhow::{Context, Result, ensure};
use devsession::Session;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// The progress is shown at least this often.
const STEP: usize = 256 << 20;
/// The check at the end downloads this much at a time.
const CHECKED: usize = 16 << 20;

fn make_sample(path: &Path) -> Result<()> {
    let values: Vec<_> = (0..6 << 20).flat_map(|index| (index as f32).to_le_bytes()).collect();
    let shapes = [("embedding", vec![6144, 1024]), ("bias", vec![1000]), ("unused", vec![0])];
    let mut tensors = vec![];
    for (name, shape) in shapes {
        let data = &values[..4 * shape.iter().product::<usize>()];
        tensors.push((name, TensorView::new(Dtype::F32, shape, data)?));
    }
    Ok(safetensors::serialize_to_file(tensors, None, path)?)
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = match std::env::args_os().nth(1) {
        Some(path) => PathBuf::from(path),
        None => {
            let path = folder.path().join("sample.safetensors");
            make_sample(&path).map(|()| path)?
        }
    };
    let cant_open = || format!("can't open {path:?}");
    ensure!(path.metadata().with_context(cant_open)?.is_file(), "{path:?} is not a file");
    let file = File::open(&path).with_context(cant_open)?;
    // SAFETY: nothing changes the file meanwhile. The parser wants all of it, but reads only the header.
    let map = unsafe { memmap2::Mmap::map(&file) }?;
    let (header_bytes, header) = SafeTensors::read_metadata(&map)
        .with_context(|| format!("{path:?} is not a whole safetensors file"))?;
    let mut infos: Vec<_> = header.tensors().into_iter().collect();
    infos.sort_by_key(|(_, info)| info.data_offsets);

    let session = Session::new()?;
    println!("{}", session.device());
    let (start, mut tensors) = (Instant::now(), vec![]);
    for (name, info) in infos {
        let (first, end) = info.data_offsets;
        let offset = size_of::<u64>() + header_bytes + first;
        // SAFETY: `read_file` writes each byte of the tensor before anything reads it.
        let tensor = unsafe { session.alloc::<u8>(end - first) }?;
        session.label(&tensor, &name)?;
        for from in (0..tensor.len()).step_by(STEP) {
            let to = tensor.len().min(from + STEP);
            session.read_file(tensor.slice(from..to)?, &file, (offset + from) as u64)?;
            let percent = 100 * (first + to) / header.data_len();
            println!("{percent:3}% {name:?}, {} {:?}", info.dtype, info.shape);
        }
        tensors.push((tensor, offset));
    }
    session.synchronize()?;
    let (bytes, seconds) = (header.data_len(), start.elapsed().as_secs_f64());
    println!("{bytes} bytes in {seconds:.3} s, {:.1} GB/s", bytes as f64 / seconds / 1e9);

    for (tensor, offset) in &tensors {
        for from in (0..tensor.len()).step_by(CHECKED) {
            let part = session.download(tensor.slice(from..tensor.len().min(from + CHECKED))?)?;
            ensure!(map[offset + from..].starts_with(&part), "the tensor at byte {offset} differs");
        }
    }
    println!("All {} tensors equal the file's.", tensors.len());
    Ok(())
}
