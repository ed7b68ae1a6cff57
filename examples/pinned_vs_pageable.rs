//! When is pinned memory worth it? Times the driver's pageable copy, ours and a pinned one from
//! 4 KiB up, and plots them.
//!
//! `cargo run --release --example pinned_vs_pageable -- [MAX_MIB] [PLOT.svg]`

use devsession::{DevicePtr, Grid, Session};
use plotters::prelude::*;
use std::io::Write;
use std::time::Instant;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const WAYS: [&str; 3] = ["driver, pageable", "devsession, pageable", "pinned"];
const DIRECTIONS: [&str; 2] = ["Upload", "Download"];

/// In seconds.
struct Row {
    bytes: usize,
    pinning: f64,
    /// By direction, then by way.
    copies: [[f64; 3]; 2],
}

fn median(bytes: usize, mut work: impl FnMut() -> Outcome) -> Outcome<f64> {
    work()?;
    let mut times = vec![];
    for _ in 0..((256 << 20) / bytes).clamp(3, 51) {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// The driver's own pageable copy in both directions. Without a GPU, `memcpy` stands in for it.
fn driver(session: &Session, from: &[u8], to: &mut [u8]) -> Outcome<[f64; 2]> {
    let bytes = from.len();
    if let Some(ordinal) = session.device().ordinal() {
        use cudarc::driver::{CudaContext, result};
        let context = CudaContext::new(ordinal)?;
        // SAFETY: the allocation has `bytes` bytes, and is freed after the blocking copies.
        unsafe {
            let device = result::malloc_sync(bytes)?;
            let up = median(bytes, || {
                Ok(result::memcpy_htod_sync(device, from).and_then(|()| context.synchronize())?)
            });
            let down = median(bytes, || Ok(result::memcpy_dtoh_sync(to, device)?));
            result::free_sync(device)?;
            return Ok([up?, down?]);
        }
    }
    let copy = || {
        to.copy_from_slice(std::hint::black_box(from));
        Ok(())
    };
    Ok([median(bytes, copy)?; 2])
}

fn measure(session: &Session, from: &[u8]) -> Outcome<Row> {
    let (bytes, mut to) = (from.len(), vec![0; from.len()]);
    let [driver_up, driver_down] = driver(session, from, &mut to)?;
    assert!(to == from);

    let device = session.zeros::<u8>(bytes)?;
    // A session pins its staging memory only once its copies have earned that.
    for _ in 0..((128 << 20) / bytes).clamp(1, 256) {
        session.write(&device, from)?;
        session.download_into(&device, &mut to)?;
    }
    to.fill(0);
    let up =
        median(bytes, || Ok(session.write(&device, from).and_then(|()| session.synchronize())?))?;
    let down = median(bytes, || Ok(session.download_into(&device, &mut to)?))?;
    assert!(to == from);

    session.trim()?;
    let start = Instant::now();
    let (mut pinned, pinning) = (session.pinned::<u8>(bytes)?, start.elapsed().as_secs_f64());
    let pinned_down = median(bytes, || {
        Ok(session.download_into(&device, &mut pinned).and_then(|()| session.synchronize())?)
    })?;
    session.fill(&device, 0)?;
    let pinned_up = median(bytes, || {
        Ok(session.write(&device, &pinned).and_then(|()| session.synchronize())?)
    })?;
    assert!(session.download(&device)? == from);
    Ok(Row {
        bytes,
        pinning,
        copies: [[driver_up, up, pinned_up], [driver_down, down, pinned_down]],
    })
}

/// A kernel can reach pinned memory, but every access then crosses the link.
fn mapped_kernel(session: &Session, bytes: usize) -> Outcome {
    let add5 = session.compile(include_str!("../kernels/wrappers.cu"))?.kernel("add5")?;
    let mut pinned = session.pinned::<i32>(bytes / 4)?;
    pinned.as_mut_slice()?.fill(0);
    let address = DevicePtr::from_address(pinned.as_mut_slice()?.as_mut_ptr() as u64);
    // SAFETY: the memory is not touched or dropped until the buffer has been dropped.
    let mapped = unsafe { session.adopt::<i32>(address, pinned.len()) }?;
    for (place, data) in
        [("device memory", session.zeros(bytes / 4)?), ("mapped host memory", mapped)]
    {
        let mut added = 0;
        let time = median(bytes, || {
            // SAFETY: the kernel changes `len` values and touches nothing else.
            unsafe { session.launch(&add5, Grid::covering(data.len() / 4), (&data, data.len())) }?;
            added += 5;
            Ok(session.synchronize()?)
        })?;
        assert!(session.download(&data)?.iter().all(|&value| value == added));
        println!(
            "add5 over {} of {place}: {:.0} GB/s",
            size(bytes),
            2.0 * bytes as f64 / time / 1e9
        );
    }
    Ok(())
}

fn size(bytes: usize) -> String {
    let step = bytes.ilog2() as usize / 10;
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB", "GiB", "TiB"][step])
}

fn plot(path: &str, device: &str, rows: &[Row]) -> Outcome {
    let point = |row: &Row, direction: usize, way: usize| {
        (row.bytes.ilog2(), row.bytes as f64 / row.copies[direction][way] / 1e9)
    };
    let top = rows
        .iter()
        .flat_map(|row| (0..6).map(move |line| point(row, line / 3, line % 3).1))
        .fold(0.0, f64::max);
    let page = SVGBackend::new(path, (960, 380)).into_drawing_area();
    page.fill(&WHITE)?;
    for (direction, area) in
        page.titled(device, ("sans-serif", 18))?.split_evenly((1, 2)).iter().enumerate()
    {
        let mut chart = ChartBuilder::on(area)
            .caption(DIRECTIONS[direction], ("sans-serif", 16))
            .margin(20)
            .x_label_area_size(25)
            .y_label_area_size(45)
            .build_cartesian_2d(12..12 + 2 * (rows.len() as u32 - 1), 0.0..top * 1.05)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_label_formatter(&|power| size(1 << power))
            .y_label_formatter(&|rate| format!("{rate:.0}"))
            .y_desc("GB/s")
            .draw()?;
        for (way, colour) in [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(120, 120, 120)]
            .into_iter()
            .enumerate()
        {
            let line = LineSeries::new(
                rows.iter().map(|row| point(row, direction, way)),
                colour.stroke_width(2),
            );
            chart.draw_series(line)?.label(WAYS[way]).legend(move |(x, y)| {
                PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2))
            });
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .background_style(WHITE)
            .draw()?;
    }
    Ok(page.present()?)
}

fn main() -> Outcome {
    let mut args = std::env::args().skip(1);
    let most_mib = args.next().map_or(Some(1024), |mib| {
        mib.parse::<usize>().ok().filter(|mib| (1..1 << 20).contains(mib))
    });
    let most = most_mib.ok_or("usage: pinned_vs_pageable [MAX_MIB] [PLOT.svg]")? << 20;
    let (path, session) = (args.next().unwrap_or("pinned_vs_pageable.svg".into()), Session::new()?);
    let caveat = if session.device().is_gpu() { "" } else { ": these are not a GPU's figures" };
    let device = format!("{}{caveat}", session.device());
    println!("{device}\n\n{:8}{:>27}{:>27}", "", "upload, GB/s", "download, GB/s");
    println!(
        "{:8}{}{:>12}{:>12}",
        "",
        "   driver     ours   pinned".repeat(2),
        "pinning",
        "pays after"
    );

    let values: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(most / 251 + 1);
    let (sizes, mut rows): (Vec<_>, _) = (
        (12..40).step_by(2).map(|power| 1 << power).filter(|&bytes| bytes <= most).collect(),
        vec![],
    );
    for &bytes in &sizes {
        eprint!("measuring {} of {}\r", rows.len() + 1, sizes.len());
        let row = measure(&session, &values[..bytes])?;
        let rates: String = row
            .copies
            .as_flattened()
            .iter()
            .map(|time| format!("{:9.1}", bytes as f64 / time / 1e9))
            .collect();
        let saved = row.copies.iter().map(|[_, ours, pinned]| ours - pinned).sum::<f64>() / 2.0;
        let pays = if saved > 0.0 {
            format!("{:.0} copies", (row.pinning / saved).ceil())
        } else {
            "never".into()
        };
        println!("{:>8}{rates}{:>9.2} ms{pays:>12}", size(bytes), row.pinning * 1e3);
        std::io::stdout().flush()?;
        rows.push(row);
    }
    println!(
        "\nPinning pays when it has saved its cost over our pageable copies, half of them each way."
    );
    mapped_kernel(&session, most.min(256 << 20))?;
    plot(&path, &device, &rows)?;
    println!("Wrote {path}.");
    Ok(())
}
