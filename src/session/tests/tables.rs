//! Launches through stored addresses keep their order, without visiting each address.

use crate::backend::cpu::Cpu;
use crate::*;

const SOURCE: &str = "__global__ void step(unsigned* const* table, size_t len) {
    for (size_t i = 0; i < len; ++i) *table[i] = *table[i] * 3 + 1; }";

type Table = Handle<DevicePtr<u32>>;

/// How many uses a launch on the table has.
fn uses_of(session: &Session, table: Table) -> Result<usize> {
    let declare = |uses: &mut engine::Uses<'_>| {
        uses.buffer(&table.span, false)?;
        uses.follow_links(false);
        Ok(uses.spans().len())
    };
    session.engine().acquire(session.in_engine(), declare).map(|(_, uses)| uses)
}

#[test]
fn a_launch_on_a_large_table_or_its_slice_or_its_copy_has_a_few_uses() -> Result<()> {
    let session = Session::builder().cpu().check(Check::Off).open()?;
    let step = session.compile(SOURCE)?.kernel("step")?;
    let (table, copy): (Table, Table) = (session.blank(5000)?, session.blank(5000)?);
    for slot in 0..table.len() {
        session.store_address(table.slice(slot..=slot)?, session.zeros::<u32>(1)?.into_handle())?;
    }
    session.copy(copy, table)?;
    assert!(uses_of(&session, table)? > 5000);
    for launched in [table, table.slice(..1)?, table.slice(1..)?, copy, copy.slice(..2500)?] {
        unsafe { session.launch(&step, Grid::new(1, 1), (launched, launched.len())) }?;
        assert!(uses_of(&session, launched)? <= 5);
    }
    Ok(())
}

/// The work runs as late as it may, and each stream is waited for against the order of the calls.
#[test]
fn random_programs_on_tables_equal_running_their_calls_one_by_one() -> Result<()> {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let session = Session::builder().check(Check::Off).open_on(Box::new(Cpu::lazy()))?;
        let step = session.compile(SOURCE)?.kernel("step")?;
        let streams = [session.stream()?, session.stream()?, session.stream()?];
        let len = if seed % 2 == 0 { 6 } else { 150 };
        let mut targets = (0..len + 3)
            .map(|_| session.zeros::<u32>(1).map(Buffer::into_handle))
            .collect::<Result<Vec<_>>>()?;
        let mut tables: [Table; 2] = [session.blank(len)?, session.blank(len)?];
        let (mut values, mut slots) =
            (vec![0u32; targets.len()], [(); 2].map(|()| Vec::from_iter(0..len)));
        for (slot, &target) in targets[..len].iter().enumerate() {
            tables
                .iter()
                .try_for_each(|table| session.store_address(table.slice(slot..=slot)?, target))?;
        }
        for _ in 0..150 {
            let (stream, which) = (&streams[random.usize(..3)], random.usize(..2));
            let (target, slot) = (random.usize(..targets.len()), random.usize(..len));
            let part = if random.bool() { 0..len } else { slot..random.usize(slot..=len) };
            match random.u8(..12) {
                0..4 => {
                    let args = (tables[which].slice(part.clone())?, part.len());
                    unsafe { stream.launch(&step, Grid::new(1, 1), args) }?;
                    for &target in &slots[which][part] {
                        values[target] = values[target].wrapping_mul(3).wrapping_add(1);
                    }
                }
                4 => {
                    stream.store_address(tables[which].slice(slot..=slot)?, targets[target])?;
                    slots[which][slot] = target;
                }
                5 => {
                    stream.copy(
                        tables[which].slice(..part.len())?,
                        tables[1 - which].slice(part.clone())?,
                    )?;
                    let copied = slots[1 - which][part].to_vec();
                    slots[which][..copied.len()].copy_from_slice(&copied);
                }
                6 => tables[which] = stream.resize(tables[which], len)?,
                7 => {
                    targets[target] = stream.resize(targets[target], 1)?;
                    for (table, slots) in tables.iter().zip(&slots) {
                        for slot in (0..len).filter(|&slot| slots[slot] == target) {
                            stream.store_address(table.slice(slot..=slot)?, targets[target])?;
                        }
                    }
                }
                8 | 9 => {
                    values[target] = random.u32(..);
                    stream.fill(targets[target], values[target])?;
                }
                10 => assert_eq!(stream.get(targets[target], 0)?, values[target], "seed {seed}"),
                _ => {
                    let read = |at: DevicePtr<u32>, _| unsafe { *(at.address() as *const u32) };
                    assert_eq!(stream.lend(targets[target], read)?, values[target], "seed {seed}");
                }
            }
        }
        streams.iter().rev().try_for_each(Stream::synchronize)?;
        let found = targets.iter().map(|&target| session.get(target, 0));
        assert_eq!(found.collect::<Result<Vec<_>>>()?, values, "seed {seed}");
    }
    Ok(())
}

#[test]
fn a_copy_of_a_table_of_rows_leads_to_the_rows() -> Result<()> {
    let session = Session::builder().check(Check::Off).open_on(Box::new(Cpu::lazy()))?;
    let (step, stream) = (session.compile(SOURCE)?.kernel("step")?, session.stream()?);
    let (rows, copy) = (session.upload_rows(&[[1u32], [2]])?, session.blank(2)?);
    let deep = session.upload_deep(|packer| [packer.add(&[3u32])])?;
    session.copy(copy.slice(..1)?, rows.table().slice(1..)?)?;
    session.copy(copy.slice(1..)?, deep.root())?;
    unsafe { stream.launch(&step, Grid::new(1, 1), (copy, 2usize)) }?;
    assert_eq!(session.download(rows.values())?, [1, 7]);
    unsafe { stream.launch(&step, Grid::new(1, 1), (copy, 2usize)) }?;
    let host = session.download_deep(&deep)?;
    assert_eq!(host.follow(host.root()[0], 1)?, [31]);
    Ok(())
}
