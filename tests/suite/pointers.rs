//! Kernels that follow addresses which they were not handed, with no declaration.
//!
//! Each follower is slow, so that a call which does not wait for it reads the old value.

use crate::gate::with_gate;
use crate::pool::uncleared;
use crate::support::*;
use devsession::*;

const BUSY: &str = "__device__ void busy() { for (const long long start = clock64(); clock64() - start < 10000000;) {} }";

/// Code that has no cast, so that only types can tell where a pointer is.
const TYPED: &str = "
    struct Job { int times; int* row; };
    struct Node { Node* next; int* row; };
    __global__ void bump(int** table, int slot) { busy(); *table[slot] += 1; }
    __global__ void bump_job(Job job) { busy(); *job.row += job.times; }
    __global__ void bump_second(Node* list) { busy(); *list->next->row += 1; }
    __global__ void point(int** table, int* row) { *table = row; }
    __global__ void point_second(Node* list, int* row) { list->next->row = row; }
    __global__ void move_first(int** to, int* const* from) { *to = *from; }
    __global__ void reverse(int** table) { int* first = table[0]; table[0] = table[1]; table[1] = first; }
    __global__ void copy_floats(float* to, const float* from) { to[0] = from[0]; to[1] = from[1]; }
    __global__ void keep_in_node(int** nodes, int* const* table) { Job* job = new Job{1, *table}; *nodes = &job->times; }
    __global__ void tally(unsigned long long* total, const unsigned char* bytes) { *total += bytes[0]; }
    __global__ void sum(int** rows, int* out) { busy(); *out = *rows[0] + *rows[1]; }";

const CASTING: &str = "
    __global__ void bump_word(const unsigned long long* table, int slot) { busy(); *(int*)table[slot] += 1; }
    __global__ void bump_at(size_t address) { busy(); *(int*)address += 1; }
    __global__ void bump_blob(const unsigned char* blob, int offset) { busy(); **(int* const*)(blob + offset) += 1; }
    __global__ void bump_tagged(const unsigned long long* table, int slot) { busy(); *(int*)(table[slot] << 8 >> 8) += 1; }
    __global__ void bump_at_tagged(size_t address) { busy(); *(int*)(address << 8 >> 8) += 1; }
    __global__ void bump_packed(const unsigned char* blob, int offset) { busy(); int* row; memcpy(&row, blob + offset, 8); *row += 1; }
    __global__ void bump_narrow(const unsigned* blob) { busy(); **(int* const*)blob += 1; }
    __global__ void point_word(unsigned long long* table, int* row) { *table = (unsigned long long)row; }
    __global__ void bump_node(int** nodes) { *((int**)*nodes)[1] += 1; }
    __global__ void add(unsigned long long* to, const unsigned long long* from) { *to += *from; }";

element! { struct Job { times: i32, row: DevicePtr<i32> } }
element! { struct Node { next: DevicePtr<Node>, row: DevicePtr<i32> } }

const MIB: usize = 1 << 20;

struct Rig {
    session: Session,
    worker: Stream,
    modules: [Module; 2],
}

impl Rig {
    fn new(builder: Builder) -> Result<Self> {
        let session = builder.check(Check::Off).open()?;
        let modules = [
            session.compile(&format!("{BUSY}{TYPED}"))?,
            session.compile(&format!("{BUSY}{CASTING}"))?,
        ];
        Ok(Self { worker: session.stream()?, session, modules })
    }

    fn on(&self, stream: &Stream, name: &str, args: impl Args) -> Result<()> {
        let kernel = self.modules[0].kernel(name).or_else(|_| self.modules[1].kernel(name))?;
        unsafe { stream.launch(&kernel, Grid::new(1, 1), args) }
    }

    fn run(&self, name: &str, args: impl Args) -> Result<()> {
        self.on(&self.worker, name, args)
    }
}

impl std::ops::Deref for Rig {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

/// Each gets a row's address to a kernel that adds 1 there, and then frees whatever held the address.
type Way = fn(&Rig, Handle<i32>) -> Result<()>;

fn ways() -> Vec<(&'static str, Way)> {
    vec![
        ("an uploaded table", |rig, row| {
            rig.run("bump", (&rig.upload(&[rig.device_ptr(row)?])?, 0))
        }),
        ("a table of integers", |rig, row| {
            rig.run("bump_word", (&rig.upload(&[7, rig.device_ptr(row)?.address()])?, 1))
        }),
        ("the far end of a long table of integers", |rig, row| {
            let mut words = vec![0; 5000];
            words[4999] = rig.device_ptr(row)?.address();
            rig.run("bump_word", (&rig.upload(&words)?, 4999))
        }),
        ("bytes", |rig, row| {
            let bytes = [[0; 8], rig.device_ptr(row)?.address().to_ne_bytes()].concat();
            rig.run("bump_blob", (&rig.upload(&bytes)?, 8))
        }),
        ("a tagged address beside a plain one", |rig, row| {
            let other = rig.zeros::<i32>(1)?;
            let words =
                [rig.device_ptr(&other)?.address(), rig.device_ptr(row)?.address() | 5 << 56];
            rig.run("bump_tagged", (&rig.upload(&words)?, 1))
        }),
        ("a tagged integer", |rig, row| {
            rig.run("bump_at_tagged", (rig.device_ptr(row)?.address() | 5 << 56,))
        }),
        ("an unaligned address beside an aligned one", |rig, row| {
            let other = rig.zeros::<i32>(1)?;
            let [other, row] = [rig.device_ptr(&other)?, rig.device_ptr(row)?]
                .map(|pointer| pointer.address().to_ne_bytes());
            rig.run(
                "bump_packed",
                (&rig.upload(&[&other, &[0; 3][..], &row, &[0; 5]].concat())?, 11),
            )
        }),
        ("32-bit words", |rig, row| {
            let address = rig.device_ptr(row)?.address();
            rig.run("bump_narrow", (&rig.upload(&[address as u32, (address >> 32) as u32])?,))
        }),
        ("bytes from a reader", |rig, row| {
            let blob = rig.zeros::<u8>(8)?;
            rig.read_from(&blob, &rig.device_ptr(row)?.address().to_ne_bytes()[..])?;
            rig.run("bump_blob", (&blob, 0))
        }),
        ("a table from pinned memory", |rig, row| {
            let mut pinned = rig.pinned(1)?;
            pinned.as_mut_slice()?[0] = rig.device_ptr(row)?;
            rig.run("bump", (&rig.upload(&pinned)?, 0))
        }),
        ("a filled table", |rig, row| {
            let table = rig.zeros(3)?;
            rig.fill(&table, rig.device_ptr(row)?).and(rig.run("bump", (&table, 2)))
        }),
        ("a copy of a table", |rig, row| {
            rig.run("bump", (&rig.duplicate(&rig.upload(&[rig.device_ptr(row)?])?)?, 0))
        }),
        ("an integer", |rig, row| rig.run("bump_at", (rig.device_ptr(row)?.address(),))),
        ("a struct of bytes", |rig, row| {
            let job = [1, rig.device_ptr(row)?.address()];
            rig.run("bump_job", (Arg::new(&job).unchecked(),))
        }),
        ("a struct", |rig, row| {
            rig.run("bump_job", (Job { times: 1, row: rig.device_ptr(row)? },))
        }),
        ("a kernel's table", |rig, row| {
            let table = rig.zeros::<DevicePtr<i32>>(1)?;
            rig.on(rig, "point", (&table, row)).and(rig.run("bump", (&table, 0)))
        }),
        ("a kernel's integer", |rig, row| {
            let table = rig.zeros::<u64>(1)?;
            rig.on(rig, "point_word", (&table, row)).and(rig.run("bump_word", (&table, 0)))
        }),
        ("a kernel's copy of a kernel's table", |rig, row| {
            let [first, second] = [rig.zeros::<DevicePtr<i32>>(1)?, rig.zeros(1)?];
            rig.on(rig, "point", (&first, row)).and(rig.on(
                rig,
                "move_first",
                (&second, &first),
            ))?;
            drop(first);
            rig.run("bump", (&second, 0))
        }),
        ("a kernel's table that came back to the host", |rig, row| {
            let table = rig.zeros::<DevicePtr<i32>>(1)?;
            rig.on(rig, "point", (&table, row))?;
            rig.run("bump", (&rig.upload(&rig.download(&table)?)?, 0))
        }),
        ("a slot that a kernel moved", |rig, row| {
            let other = rig.zeros::<i32>(1)?;
            let table = rig.upload(&[rig.device_ptr(row)?, rig.device_ptr(&other)?])?;
            rig.on(rig, "reverse", (&table,)).and(rig.run("bump", (table.slice(1..)?, 0)))
        }),
        ("a list", |rig, row| {
            let second = rig.zeros::<Node>(1)?;
            let first =
                rig.upload(&[Node { next: rig.device_ptr(&second)?, row: DevicePtr::NULL }])?;
            rig.on(rig, "point_second", (&first, row)).and(rig.run("bump_second", (&first,)))
        }),
        ("a table that a borrower filled", |rig, row| {
            let table = rig.zeros::<DevicePtr<i32>>(1)?;
            rig.lend((&table, row), |(slot, row), _| unsafe {
                rig.copy_raw(slot, HostPtr::new(&row), 1)
            })??;
            rig.run("bump", (&table, 0))
        }),
        ("a recorded kernel's table", |rig, row| {
            let table = rig.zeros::<DevicePtr<i32>>(1)?;
            let (recording, ()) =
                rig.recording(|recorded| rig.on(recorded, "point", (&table, row)))?;
            unsafe { rig.replay(&recording) }.and(rig.run("bump", (&table, 0)))
        }),
        ("a replay on a table", |rig, row| {
            let table = rig.upload(&[rig.device_ptr(row)?.address()])?;
            let (recording, ()) =
                rig.recording(|recorded| rig.on(recorded, "bump_word", (&table, 0)))?;
            unsafe { rig.worker.replay(&recording) }
        }),
    ]
}

#[test]
fn a_kernel_is_in_order_with_whatever_an_address_leads_it_to() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    for (name, way) in ways() {
        let row = rig.upload(&[10])?;
        way(&rig, row.handle())?;
        assert_eq!(rig.get(&row, 0)?, 11, "{name}");
    }
    rig.trim()?;
    assert_eq!(rig.stats()?.reserved_bytes, 0);
    Ok(())
}

#[test]
fn memory_that_is_freed_behind_such_a_kernel_is_not_reused_under_it() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    for (name, way) in ways() {
        way(&rig, rig.upload(&[10])?.handle())?;
        let others = (0..8).map(|_| rig.upload(&[7])).collect::<Result<Vec<_>>>()?;
        rig.synchronize()?;
        assert!(others.iter().all(|other| rig.get(other, 0) == Ok(7)), "{name}");
    }
    Ok(())
}

#[test]
fn a_variable_keeps_what_a_kernel_stored_in_it() -> Outcome {
    let sources = [
        "__device__ int* kept; __global__ void step(int* row) { if (row) kept = row; else { busy(); ++*kept; } }",
        "__global__ void step(int* row) { static int* kept; if (row) kept = row; else { busy(); ++*kept; } }",
    ];
    for source in sources {
        let session =
            Session::builder().check(Check::Off).budget(10 * MIB).spill(64 * MIB).open()?;
        let (step, worker) =
            (kernel(&session, &format!("{BUSY}{source}"), "step")?, session.stream()?);
        let row = session.upload(&vec![10; MIB])?;
        unsafe { session.launch(&step, Grid::new(1, 1), (&row,)) }?;
        let others = [session.upload(&vec![7; MIB])?, session.upload(&vec![7; MIB])?];
        unsafe { worker.launch(&step, Grid::new(1, 1), (Arg::NULL,)) }?;
        assert_eq!(
            [&row, &others[0], &others[1]].map(|one| session.get(one, 0).unwrap()),
            [11, 7, 7]
        );
    }
    Ok(())
}

#[test]
fn a_buffer_whose_address_a_kernel_stored_is_not_spilled_while_that_may_be_followed() -> Outcome {
    let rig = Rig::new(Session::builder().budget(10 * MIB).spill(64 * MIB))?;
    let press = || Result::Ok([rig.upload(&vec![7; MIB])?, rig.upload(&vec![7; MIB])?]);
    let (table, words) = (rig.zeros::<DevicePtr<i32>>(1)?, rig.zeros::<u64>(1)?);
    for by_integer in [false, true] {
        let row = rig.upload(&vec![10; MIB])?;
        let mut address = vec![];
        if by_integer {
            rig.run("point_word", (&words, &row))?;
            address = rig.download(&words)?;
            rig.fill(&words, 0)?;
        } else {
            rig.run("point", (&table, &row))?;
        }
        let others = press()?;
        match by_integer {
            true => rig.write(&words, &address).and(rig.run("bump_word", (&words, 0))),
            false => rig.run("bump", (&table, 0)),
        }?;
        assert_eq!([&row, &others[0], &others[1]].map(|one| rig.get(one, 0).unwrap()), [11, 7, 7]);
    }
    Ok(())
}

#[test]
fn buffers_that_a_kernel_only_could_have_stored_are_still_spilled() -> Outcome {
    let rig = Rig::new(Session::builder().budget(14 * MIB).spill(128 * MIB))?;
    let (rows, total) = (rig.upload_rows(&[[1], [2]])?, rig.zeros::<u64>(1)?);
    let mut kept = vec![];
    for _ in 0..6 {
        let (out, words) = (rig.zeros::<i32>(MIB)?, rig.upload(&vec![5u64; MIB / 2])?);
        rig.run("sum", (&rows, &out)).and(rig.run("add", (&total, &words)))?;
        kept.push((out, words));
    }
    assert!(kept.iter().all(|(out, _)| rig.get(out, 0) == Ok(3)));
    assert_eq!(rig.get(&total, 0)?, 30);
    Ok(())
}

#[test]
fn a_freed_or_resized_row_never_leads_to_another_buffer() -> Outcome {
    for (by_kernel, resizes) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = Rig::new(Session::builder())?;
        let (mut row, table) = (Some(rig.upload(&[1])?), rig.zeros(1)?);
        match by_kernel {
            true => rig.run("point", (&table, &row.as_ref().unwrap())),
            false => rig.set(&table, 0, rig.device_ptr(row.as_ref().unwrap())?),
        }?;
        let _neighbour = rig.zeros::<i32>(1)?;
        row.as_mut().filter(|_| resizes).map(|row| row.resize(MIB)).transpose()?;
        row.take_if(|_| !resizes);
        rig.synchronize()?;
        let others = (0..8).map(|_| rig.upload(&[7])).collect::<Result<Vec<_>>>()?;
        rig.run("bump", (&table, 0)).and(rig.synchronize())?;
        assert!(others.iter().all(|other| rig.get(other, 0) == Ok(7)));
    }
    Ok(())
}

#[test]
fn a_freed_rows_memory_comes_back_when_it_is_needed_and_the_other_rows_work_on() -> Outcome {
    let rig = Rig::new(Session::builder().budget(16 * MIB))?;
    let (small, large) = (rig.upload(&[10])?, rig.zeros::<i32>(3 * MIB)?);
    let addresses = [rig.device_ptr(&small)?, rig.device_ptr(&large)?];
    let table = rig.upload(&addresses)?;
    drop(large);
    let next = rig.zeros::<i32>(3 * MIB)?;
    rig.run("bump", (&table, 0))?;
    assert_eq!(rig.get(&small, 0)?, 11);
    let (now, start) = (rig.download(&table)?, rig.device_ptr(&next)?.address());
    assert_eq!(now[0], addresses[0]);
    assert!(
        now[1] != addresses[1] && !(start..start + 12 * MIB as u64).contains(&now[1].address())
    );
    Ok(())
}

#[test]
fn taking_a_freed_rows_memory_back_changes_no_word_that_is_still_valid() -> Outcome {
    element! { struct Ends { begin: DevicePtr<i32>, end: DevicePtr<i32> } }
    for (freed, is_short) in [(0, false), (1, false), (0, true), (1, true)] {
        let rig = Rig::new(Session::builder().budget(16 * MIB))?;
        let mut rows = vec![rig.zeros::<i32>(1024)?, rig.zeros(1024)?];
        let begins = [rig.device_ptr(&rows[0])?, rig.device_ptr(&rows[1])?];
        let ends = begins.map(|begin| Ends { begin, end: begin.wrapping_add(1024) });
        let numbers = [7, begins[freed].address(), 9];
        let (table, log) = (rig.upload(&ends)?, rig.upload(&numbers)?);
        drop(rows.remove(freed));
        rig.trim()?;
        assert_eq!(rig.download(&log)?, numbers);
        let fill = || Vec::from_iter(std::iter::from_fn(|| rig.zeros::<u8>(MIB).ok()));
        let _all = is_short.then(fill);
        let (now, before) = (rig.get(&table, 1 - freed)?, ends[1 - freed]);
        assert_eq!((now.begin, now.end), (before.begin, before.end), "{freed} {is_short}");
    }
    Ok(())
}

#[test]
fn an_address_in_a_node_that_a_kernel_allocated_keeps_its_buffer_in_place() -> Outcome {
    let rig = Rig::new(Session::builder().budget(10 * MIB).spill(64 * MIB))?;
    let (row, nodes) = (rig.upload(&vec![10; MIB])?, rig.zeros::<DevicePtr<i32>>(1)?);
    let table = rig.zeros::<DevicePtr<i32>>(1)?;
    rig.run("point", (&table, &row)).and(rig.run("keep_in_node", (&nodes, &table)))?;
    drop(table);
    assert!(rig.evict(&row).is_err());
    let others = [rig.upload(&vec![7; MIB])?, rig.upload(&vec![7; MIB])?];
    rig.run("bump_node", (&nodes,))?;
    assert_eq!([&row, &others[0], &others[1]].map(|one| rig.get(one, 0).unwrap()), [11, 7, 7]);
    Ok(())
}

#[test]
fn a_table_that_a_kernel_copies_as_floats_still_leads_to_its_row() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    let (row, copy) = (rig.upload(&[10])?, rig.zeros::<u64>(1)?);
    let table = rig.upload(&[rig.device_ptr(&row)?])?;
    rig.run("copy_floats", (Arg::new(&copy).unchecked(), Arg::new(&table).unchecked()))?;
    rig.synchronize().and(rig.run("bump_word", (&copy, 0)))?;
    assert_eq!(rig.get(&row, 0)?, 11);
    Ok(())
}

#[test]
fn an_uploaded_integer_leads_to_pinned_memory_too() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    let pinned = rig.pinned::<i32>(1)?;
    let table = rig.upload(&[pinned.as_slice()?.as_ptr() as u64])?;
    rig.run("bump_word", (&table, 0))?;
    assert_eq!(pinned.as_slice()?[0], 1);
    Ok(())
}

#[test]
fn a_kernel_without_casts_keeps_nothing_although_its_neighbour_has_some() -> Outcome {
    let session = Session::builder().budget(16 * MIB).open()?;
    let tally = kernel(&session, &format!("{BUSY}{TYPED}{CASTING}"), "tally")?;
    let total = session.zeros::<u64>(1)?;
    let (recording, ()) = session.recording(|session| {
        (0..20).try_for_each(|_| {
            let bytes = session.zeros::<u8>(2 * MIB)?;
            session.fill(&bytes, 1)?;
            unsafe { session.launch(&tally, Grid::new(1, 1), (&total, &bytes)) }
        })
    })?;
    unsafe { session.replay(&recording) }?;
    assert_eq!(session.get(&total, 0)?, 20);
    Ok(())
}

#[test]
fn a_table_that_is_pointed_at_a_new_row_in_each_step_keeps_memory_flat() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    let (by_host, by_kernel) = (rig.zeros(1)?, rig.zeros::<DevicePtr<i32>>(1)?);
    for _ in 0..200 {
        let rows = [uncleared::<i32>(&rig, 2 * MIB)?, uncleared(&rig, 2 * MIB)?];
        rig.set(&by_host, 0, rig.device_ptr(&rows[0])?).and(rig.on(
            &rig,
            "point",
            (&by_kernel, &rows[1]),
        ))?;
    }
    assert!(rig.stats()?.reserved_bytes < 512 * MIB);
    Ok(())
}

#[test]
fn tables_that_point_to_each_other_are_freed() -> Outcome {
    let session = Session::builder().max_idle(0).open()?;
    let nodes = [session.zeros::<Node>(1)?, session.zeros(1)?, session.zeros(1)?];
    for (node, next) in [(0, 1), (1, 0), (2, 2)] {
        session.set(
            &nodes[node],
            0,
            Node { next: session.device_ptr(&nodes[next])?, row: DevicePtr::NULL },
        )?;
    }
    drop(nodes);
    session.synchronize()?;
    assert_eq!(session.stats()?.reserved_bytes, 0);
    Ok(())
}

#[test]
fn plain_kernels_and_separate_tables_run_beside_a_held_stream() {
    with_gate(|session, gate| {
        let (worker, held) = (session.stream()?, session.stream()?);
        let module = session.compile(&format!("{BUSY}{TYPED}"))?;
        let (bump, wrappers) = (module.kernel("bump")?, Wrappers::new(session)?);
        let [stuck, row, plain] = [(); 3].map(|()| session.zeros::<i32>(2).unwrap());
        let _theirs = session.upload(&[session.device_ptr(&stuck)?])?;
        let table = session.upload(&[session.device_ptr(&row)?])?;
        session.device_ptr(&plain).and(session.synchronize())?;
        gate.hold(&held, stuck.slice(..1)?, stuck.slice(1..)?)?;
        unsafe { worker.launch(&bump, Grid::new(1, 1), (&table, 0)) }?;
        wrappers.run(&worker, "add5", &plain)?;
        assert_eq!([worker.get(&row, 0)?, worker.get(&plain, 0)?], [1, 5]);
        gate.open(session)
    });
}

#[test]
fn a_look_at_pinned_memory_waits_for_the_kernels_that_use_it() -> Outcome {
    let rig = Rig::new(Session::builder())?;
    let add = kernel(
        &rig,
        &format!("{BUSY}__global__ void add(int* to, const int* from) {{ busy(); *to += *from; }}"),
        "add",
    )?;
    let (mut host, mut one) = (rig.pinned::<i32>(2)?, rig.pinned::<i32>(1)?);
    one.as_mut_slice()?[0] = 1;
    let address = DevicePtr::<i32>::from_address(host.as_slice()?.as_ptr() as u64);
    let (adopted, table) = (unsafe { rig.adopt(address, 2) }?, rig.upload(&[address])?);
    let grid = Grid::new(1, 1);
    for round in 1..=6 {
        match round {
            1 => unsafe { rig.worker.launch(&add, grid, (&mut host, &one)) },
            2 => unsafe { rig.worker.launch(&add, grid, (host.slice_mut(..1)?, one.slice(..)?)) },
            3 => unsafe { rig.worker.launch(&add, grid, (address, &one)) },
            4 => unsafe { rig.worker.launch(&add, grid, (&adopted, &one)) },
            5 => rig.run("bump", (&table, 0)),
            _ => rig.run("bump_at", (address.address(),)),
        }?;
        assert_eq!(host.as_slice()?, [round, 0]);
    }
    let (recording, ()) =
        rig.recording(|stream| unsafe { stream.launch(&add, grid, (&mut host, &one)) })?;
    drop(one);
    unsafe { rig.worker.replay(&recording) }?;
    assert_eq!(host.as_slice()?, [7, 0]);
    assert_error!(unsafe { rig.launch(&add, grid, (&host, &rig.pinned::<f32>(1)?)) }, ArgumentType);
    Ok(())
}

#[test]
fn on_the_cpu_backend_other_code_sees_each_call_on_exposed_memory_at_once() -> Outcome {
    let rig = Rig::new(Session::builder().cpu())?;
    let (row, mut theirs) = (rig.zeros::<i32>(1)?, [0]);
    let adopted =
        unsafe { rig.adopt(DevicePtr::<i32>::from_address(theirs.as_mut_ptr() as u64), 1) }?;
    for address in [rig.expose(&row)?, rig.device_ptr(&adopted)?] {
        rig.run("bump_job", (Job { times: 42, row: address },))?;
        assert_eq!(unsafe { (address.address() as *const i32).read_volatile() }, 42);
    }
    Ok(())
}
